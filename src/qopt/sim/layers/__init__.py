"""Turn each layer into steps, in integers where the profile knows how."""

from collections.abc import Callable

from qopt.kernels import KernelError
from qopt.sim.layers import activation, elementwise, movement, products, windows
from qopt.sim.layers.lowering import Lowering
from qopt.sim.network import ADOPT, ARITHMETIC, FUNCTION, QUANTIZE, RESCALE, Layer, is_elementwise
from qopt.sim.profiles.base import NoIntegerForm

# Each gives the layer's form, as `SimulatedLayer.form` names it.
_HANDLERS: dict[str, Callable[[Lowering, Layer], str]] = {
    QUANTIZE: elementwise.quantize,
    ADOPT: elementwise.adopt,
    RESCALE: elementwise.rescale,
    FUNCTION: elementwise.function,
    **dict.fromkeys(ARITHMETIC, elementwise.arithmetic),
    "Softmax": elementwise.softmax,
    "Conv": products.convolution,
    "ConvTranspose": products.transposed_convolution,
    "Gemm": products.matrix_product,
    "MatMul": products.matrix_product,
    "AveragePool": windows.average_pool,
    "GlobalAveragePool": windows.global_average_pool,
    "GlobalMaxPool": windows.global_max_pool,
    "Resize": windows.bilinear,
    "Concat": movement.concat,
}


def lower(lowering: Lowering, layer: Layer) -> str:
    form = activation.fused(lowering, layer, _lower) if layer.parts else _lower(lowering, layer)
    if remark := lowering.profile.remark(layer, form):
        layer.note(remark)
    return form


def _lower(lowering: Lowering, layer: Layer) -> str:
    handler = movement.move if layer.moves else _HANDLERS.get(layer.kind, _unknown)
    try:
        return handler(lowering, layer)
    except NoIntegerForm as reason:
        layer.note(str(reason))
    except KernelError as error:
        layer.note(f"the kernels cannot take it: {error.message}")
    for tensor, view in zip(layer.outputs, lowering.in_float([layer]), strict=True):
        lowering.define_plain(tensor, view)
    return "float"


def _unknown(lowering: Lowering, layer: Layer) -> str:
    network = lowering.network
    if layer.ops[0].endswith("uantizeLinear"):
        raise NoIntegerForm("only one scale on 8 or 16 bits makes an integer tensor")
    if layer.inputs and not any(map(network.params_of, layer.inputs)):
        raise lowering.uncoded(layer.inputs[0])
    if is_elementwise(layer.nodes[0]) and layer.output.params is None:
        raise NoIntegerForm("its result is not quantized")
    raise NoIntegerForm("no integer form of it is known")
