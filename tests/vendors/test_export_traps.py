"""The models that have tripped rewriters come through an export with their results unchanged."""

from functools import partial

import onnx
import pytest
from oracle import assert_close, feeds_for, run
from test_traps import NAMES, trap

import qopt

# Hailo has no CPU fallback, and no cut of these leaves it a part to run.
NOTHING_FOR_HAILO = {
    "matmul_add_1d_operands",
    "maxpool_indices_output",
    "reshape_allowzero",
    "reshape_zero_copies_dim",
    "slice_negative_axes_int64_max",
    "slice_omitted_axes",
    "softmax_opset11_flattens",
}


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("qdq")])
def test_the_folders_models_give_the_traps_results(tmp_path, name, target):
    given = trap(name)
    weights = {tensor.name for tensor in given.graph.initializer}
    tensors = {key: array for key, array in feeds_for(given).items() if key not in weights}
    wanted, shapes = run(given, tensors), {key: array.shape for key, array in tensors.items()}
    export = partial(qopt.export, given, tmp_path, target, shapes=shapes, data=[dict(tensors)])
    if target == "hailo" and name in NOTHING_FOR_HAILO:
        with pytest.raises(qopt.QoptError, match="hailo takes no part of this model"):
            export()
        return
    report = export()
    assert "model.onnx" in report.files
    for file in (
        file for file in ("front.onnx", "model.onnx", "tail.onnx") if file in report.files
    ):
        part = onnx.load(tmp_path / file)
        onnx.checker.check_model(part, full_check=True)
        types = {i.name: i.type.tensor_type.elem_type for i in part.graph.input}
        as_numpy = onnx.helper.tensor_dtype_to_np_dtype  # a float16 model is exported in float32
        results = run(part, {name: tensors[name].astype(as_numpy(t)) for name, t in types.items()})
        tensors |= dict(zip((info.name for info in part.graph.output), results, strict=True))
    for info, right in zip(given.graph.output, wanted, strict=True):
        found = tensors[info.name]
        assert_close(found.astype("float16") if right.dtype == "float16" else found, right)
