"""Make one activation's scale 40 times too large or 50 times too small, at each activation in
turn, and count how often `qopt analyze` names that tensor first. Exits with 1 on any miss."""

import sys

import onnx
from simulator_models import argument_parser, feeds, quantized

import qopt

FACTORS = {"x 40": 40, "/ 50": 1 / 50}
# So few that they fill their ranges badly, which invites false findings.
FIRST_IMAGE, IMAGES = 100, 2


def scales(model: onnx.ModelProto) -> dict[str, str]:
    """Each scale, and the first tensor that has it, by its name in the float model."""
    found: dict[str, str] = {}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            found.setdefault(node.input[1], node.input[0].removesuffix("_QuantizeLinear_Input"))
    return found


def planted(model: onnx.ModelProto, name: str, factor: float) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    scale = next(tensor for tensor in copy.graph.initializer if tensor.name == name)
    wrong = (onnx.numpy_helper.to_array(scale) * factor).astype("float32")
    scale.CopyFrom(onnx.numpy_helper.from_array(wrong, name))
    return copy


if __name__ == "__main__":
    parser = argument_parser(__doc__, "resnet18 efficientnet_lite0")
    parser.add_argument("--every", type=int, default=1, help="plant at every n-th activation only")
    given, misses = parser.parse_args(), 0
    for name in given.models:
        model, data = (
            onnx.load(quantized(given, name, "uint8")),
            list(feeds(given, name, FIRST_IMAGE, IMAGES)),
        )
        for turn, (label, factor) in enumerate(FACTORS.items()):
            hits, places = 0, list(scales(model).items())[turn % given.every :: given.every]
            for scale, tensor in places:
                wrong = planted(model, scale, factor)
                report = qopt.analyze(
                    given.corpus / f"{name}.onnx", wrong, data=data, sensitivity=1, threads=1
                )
                found = [(finding.kind, finding.tensor) for finding in report.findings]
                hits += (hit := bool(found) and found[0][1] == tensor)
                print(f"  {'ok  ' if hit else 'MISS'} {tensor} {label}: {found}", file=sys.stderr)
            misses += len(places) - hits
            print(f"{name}, scale {label}: first in {hits} of {len(places)}", flush=True)
    sys.exit(bool(misses))
