"""A 16-bit input fed as two bytes a pixel."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from oracle import assert_close, model, ops, run

import qopt
from qopt.cli import main

EVERY_VALUE = np.random.default_rng(0).permutation(65536).astype("<u2")
DEPTH_NET = (
    "(float[1,1,4,6] depth) => (y) <float[2,1,3,3] w> { y = Conv<pads=[1,1,1,1]>(depth, w) }"
)


def input_shape(proto):
    return [dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim]


@pytest.mark.parametrize("target", [target.name for target in qopt.list_targets()])
@pytest.mark.parametrize("dtype", ["float", "uint16", "int32"])
@pytest.mark.parametrize(
    ("shape", "in_bytes"),
    [([1, 1, 128, 512], [1, 1, 128, 1024]), ([1, 128, 512, 1], [1, 128, 1024, 1])],
)
def test_all_65536_values_come_back_exactly(shape, in_bytes, dtype, target):
    original = model(f"({dtype}{shape} depth) => (y) {{ y = Cast<to=1>(depth) }}")
    result = qopt.rewrite(original, target, two_bytes="depth")
    assert (input_shape(result.model), result.report.verification.status) == (in_bytes, "equal")
    (back,) = run(result.model, {"depth": EVERY_VALUE.view(np.uint8).reshape(in_bytes)})
    np.testing.assert_array_equal(back, EVERY_VALUE.reshape(shape))


@pytest.mark.parametrize("dtype", ["float", "uint16"])
def test_rvc4_takes_the_rebuild_and_says_what_float16_keeps(dtype):
    original = model(f"({dtype}[1,1,4,6] depth) => (y) {{ f = Cast<to=1>(depth) y = Relu(f) }}")
    report = qopt.rewrite(original, "rvc4", two_bytes="depth").report
    assert report.ok
    assert ["2,048" in risk.message for risk in report.after.warnings] == [True]


def test_it_combines_with_folded_preprocessing_and_verify_accounts_for_both():
    original = model(DEPTH_NET)
    options = {"mean": [500], "std": [1000], "fold_preprocessing": True}
    result = qopt.rewrite(original, "rvc4", two_bytes="depth", **options)
    frame = EVERY_VALUE[:24].reshape(1, 1, 4, 6)
    expected = run(original, {"depth": (frame.astype(np.float32) - 500) / 1000})
    assert_close(run(result.model, {"depth": frame.view(np.uint8)}), expected)
    assert qopt.verify(original, result.model).status == "equal"


def test_verify_catches_swapped_bytes():
    original = model(DEPTH_NET)
    edited = qopt.rewrite(original, "rvc4", two_bytes="depth").model
    assert qopt.verify(original, edited).status == "equal"
    low, high = (node for node in edited.graph.node if node.op_type == "Slice")
    low.input[1], high.input[1] = high.input[1], low.input[1]
    assert qopt.verify(original, edited).status == "different"


def test_data_are_given_as_the_new_model_takes_them():
    data = [{"depth": EVERY_VALUE[:24].view(np.uint8).reshape(1, 1, 4, 12)}]
    report = qopt.rewrite(model(DEPTH_NET), "rvc4", two_bytes="depth", data=data).report
    assert (report.verification.status, report.verification.samples) == ("equal", 1)


def test_a_second_run_changes_nothing():
    once = qopt.rewrite(model(DEPTH_NET), "rvc4", two_bytes="depth").model
    assert qopt.rewrite(once, two_bytes="depth").model == once


@pytest.mark.parametrize(
    ("declared", "name", "cause"),
    [
        ("float[1,8]", "dept", "did you mean 'depth'"),
        ("float16[1,8]", "depth", "add --float32"),
        ("uint8[1,8]", "depth", "cannot hold 16-bit"),
        ("int16[1,8]", "depth", "cannot hold 16-bit"),
        ("float[N,8]", "depth", "--shape"),
    ],
)
def test_an_unfit_input_is_refused(declared, name, cause):
    original = model(f"({declared} depth) => (y) {{ y = Identity(depth) }}")
    with pytest.raises(qopt.QoptError, match=cause):
        qopt.rewrite(original, "rvc4", two_bytes=name)


def test_the_command_edits_the_named_input_alone(tmp_path):
    original = model("(float[1,8] depth, float[1,8] other) => (y) { y = Sub(depth, other) }")
    onnx.save(original, path := str(tmp_path / "m.onnx"))
    out = str(tmp_path / "out.onnx")
    done = CliRunner().invoke(main, ["rewrite", path, out, "-t", "rvc4", "--two-bytes", "depth"])
    written = onnx.load(out)
    assert (done.exit_code, ops(written)[-1]) == (0, "Sub")
    assert [info.type.tensor_type.elem_type for info in written.graph.input] == [2, 1]
