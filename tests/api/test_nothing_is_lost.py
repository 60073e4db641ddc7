"""No command destroys what it read, leaves a stale file, or finds a bad destination late."""

import errno
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from handed_models import command, contents, inputs, net, photos, quantized
from oracle import assert_close, feeds_for, model, run

import qopt
from qopt.graph import save

RULE = '''@legalize
def thresholded_relu_at_zero(y=ThresholdedRelu(x, alpha=0.0)):
    """ThresholdedRelu at zero is Relu."""
    return Relu(x)
'''
CUSTOM = "(float[1,4] x) => (float[1,4] y) <float[4,4] w> { i = Identity(x) m = MatMul(i, w) y = acme.Magic(m) }"
OTHER = "(float[1,3,16,16] image) => (r3) <float[8,3,1,1] w> { c = Conv(image, w) r3 = Relu(c) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(net(), "m.onnx")
    onnx.save(model(OTHER, seed=1), "other.onnx")
    np.save("x.npy", inputs(16))
    return tmp_path


def shell(line, status=0):
    done = command(*line.split())
    assert done.exit_code == status, done.output
    return done.output


def save_custom(text=CUSTOM):
    custom = model(text)
    custom.opset_import.add(domain="acme", version=1)
    onnx.save(custom, "custom.onnx")


@pytest.mark.parametrize(
    "line",
    [
        "quantize m.onnx m.onnx -t tidl --data x.npy",
        "quantize link.onnx photos/../m.onnx -t tidl --data x.npy",
        "quantize m.onnx x.npy -t tidl --data x.npy",
        "quantize m.onnx photos/001.png -t tidl --data list.txt",
        "quantize m.onnx out.onnx -t tidl --data photos --save-stats photos/001.png",
        "quantize m.onnx out.onnx -t tidl --data list.txt --save-stats list.txt",
        "quantize m.onnx my.rules -t tidl --stats my.rules",
        "quantize split.onnx weights.bin -t tidl --data x.npy",
        "rewrite m.onnx link.onnx -t tidl --end r3",
        "rewrite m.onnx m.onnx -t tidl --start r1",
        "rewrite m.onnx m.onnx -t tidl --fold-preprocessing --std 255 --uint8",
        "rewrite double.onnx double.onnx -t tidl --float32",
        "rewrite free.onnx free.onnx -t tidl --shape 1,4",
        "rewrite custom.onnx custom.onnx -t tidl",
        "rewrite m.onnx out.onnx -t tidl --end r3 --tail x.npy --data x.npy",
        "rewrite m.onnx my.rules -t tidl --rules .",
        "rewrite constant.onnx constant.bin -t tidl",
        "check split.onnx -t tidl --html weights.bin",
        "analyze m.onnx q.onnx --data photos --html photos/001.png",
        "simulate q.onnx --data list.txt --output list.txt",
        "simulate split_q.onnx --data x.npy --output q.bin",
    ],
)
def test_a_file_that_was_read_is_not_replaced(folder, line):
    photos(folder / "photos")
    Path("list.txt").write_text("photos/000.png\nphotos/001.png\n")
    Path("my.rules").write_text(RULE)
    Path("link.onnx").symlink_to("m.onnx")
    onnx.save(quantized("tidl"), "q.onnx")
    apart = {"save_as_external_data": True, "size_threshold": 200}
    onnx.save(net(), "split.onnx", location="weights.bin", **apart)
    onnx.save(onnx.load("q.onnx"), "split_q.onnx", location="q.bin", **apart)
    constant = model("(float[99] x) => (y) { y = Add(x, x) }")
    value = onnx.numpy_helper.from_array(np.arange(99, dtype=np.float32), "k")
    constant.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], value=value))
    constant.graph.node[1].input[1] = "k"
    onnx.save(constant, "constant.onnx", location="constant.bin", convert_attribute=True, **apart)
    onnx.save(model("(double[4] x) => (y) <double[4] w> { y = Mul(x, w) }"), "double.onnx")
    onnx.save(model("(float[N,4] x) => (y) { y = Relu(x) }"), "free.onnx")
    save_custom()
    before = contents(folder)
    refusal = shell(line, 2)
    assert any(words in refusal for words in ("would destroy", "read and written", "web page"))
    assert contents(folder) == before


@pytest.mark.parametrize(
    "line",
    [
        "simulate q.onnx --data x.npy -o other.onnx",
        "simulate q.onnx --data x.npy -o best.pt",
        "quantize m.onnx out.onnx -t tidl --data x.npy --save-stats other.onnx",
        "quantize m.onnx best.pt -t tidl --data x.npy",
        "rewrite m.onnx x.npy -t tidl",
        "rewrite m.onnx out.onnx -t tidl --end r3 --tail best.pt",
    ],
)
def test_a_result_does_not_replace_a_file_of_another_kind(folder, line):
    Path("best.pt").write_bytes(b"PK\x03\x04 weights")
    before = contents(folder)
    assert "would destroy a file that is not" in shell(line, 2)
    assert contents(folder) == before


def test_a_result_replaces_an_earlier_one_whatever_its_name():
    for _ in range(2):
        shell("quantize m.onnx out.int8 -t tidl --data x.npy --effort plain --save-stats out.json")


def test_the_python_calls_refuse_as_the_commands_do(folder):
    onnx.save(model("(float[1,8] x) => (y) { y = Erf(x) }"), "erf.onnx")
    approximated = qopt.rewrite("erf.onnx", "tidl", enable="erf_to_tanh")
    assert approximated.report.verification.status == "approximate"
    result, before = qopt.quantize("m.onnx", "x.npy", "tidl"), contents(folder)
    for attempt in (
        lambda: approximated.save("erf.onnx"),
        lambda: result.save("m.onnx"),
        lambda: result.save("out.onnx", stats="x.npy"),
    ):
        with pytest.raises(qopt.QoptError, match="would destroy"):
            attempt()
    assert contents(folder) == before


def test_a_trace_does_not_replace_the_data_or_remove_the_output(folder):
    onnx.save(quantized("tidl"), "q.onnx")
    shell("simulate q.onnx --data x.npy --trace t")
    np.save("t/0000.npy", inputs(1))
    Path("new").mkdir()
    before = contents(folder)
    assert "is read" in shell("simulate q.onnx --data t/0000.npy --trace t", 2)
    assert "one file" in shell("simulate q.onnx --data x.npy --trace new -o new/trace.json", 2)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "line",
    ["rewrite other.onnx out.onnx -t tidl", "quantize other.onnx out.onnx -t tidl --data x.npy"],
)
def test_the_tail_of_a_replaced_model_goes_with_it(line):
    shell("rewrite m.onnx out.onnx -t tidl --end r3")
    shell(line)
    assert not Path("out.tail.onnx").exists()


def test_a_tail_stays_with_its_model_through_rewriting_and_quantizing():
    shell("rewrite m.onnx out.onnx -t tidl --end r3")
    shell("rewrite other.onnx out.bak -t tidl")
    shutil.copy("out.tail.onnx", "q.tail.onnx")
    assert "tail" not in shell("rewrite out.onnx out.onnx")
    shell("quantize out.onnx q.onnx --data x.npy")
    for name in ("out", "q"):
        shell(f"export {name}.onnx {name}")
        assert Path(name, "tail.onnx").exists()


@pytest.mark.parametrize("made_by_qopt", [True, False])
def test_a_tail_that_the_user_made_or_changed_is_kept_and_not_exported(made_by_qopt):
    shell("rewrite m.onnx out.onnx -t tidl --end r3")
    tail = onnx.load("out.tail.onnx")
    if made_by_qopt:
        tail.graph.node[0].op_type = "GlobalMaxPool"
    else:
        tail.ClearField("metadata_props")
    onnx.save(tail, "out.tail.onnx")
    assert "out.tail.onnx is not the tail" in shell("rewrite other.onnx out.onnx -t tidl")
    assert onnx.load("out.tail.onnx") == tail
    assert "left out" in shell("export out.onnx folder")
    assert not Path("folder/tail.onnx").exists()


def test_export_refuses_the_tail_of_another_model_with_the_same_names():
    retrained = net()
    retrained.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(np.ones(5, "f4"), "b4"))
    qopt.rewrite(net(), "tidl", end="r3").save("a.onnx")
    qopt.rewrite(retrained, "tidl", end="r3").save("b.onnx")
    assert "another model" in shell("export a.onnx folder --tail b.tail.onnx", 2)


def test_the_data_file_of_a_replaced_model_goes_unless_a_copy_needs_it(folder, monkeypatch):
    monkeypatch.setattr(save, "MOST_INLINE_BYTES", 1000)
    text = "(float[1,40] x) => (y) <float[40,40] w> { y = MatMul(x, w) }"
    Path("out.onnx.mine.data").write_bytes(b"mine")
    for seed in range(3):
        qopt.rewrite(model(text, seed=seed), "tidl", verify=False).save("out.onnx")
        if seed == 0:
            shutil.copy("out.onnx", "backup")
    assert len(list(folder.glob("out.onnx.*.data"))) == 3
    feeds = feeds_for(model(text))
    for file, seed in (("backup", 0), ("out.onnx", 2)):
        assert_close(run(folder / file, feeds), run(model(text, seed=seed), feeds))


@pytest.mark.parametrize(
    "line",
    [
        "rewrite none.onnx locked/out.onnx",
        "rewrite none.onnx into_locked.onnx",
        "rewrite none.onnx out.onnx --end r3 --tail locked/tail.onnx",
        "quantize none.onnx out.onnx --save-stats locked/stats",
        "check none.onnx --html locked/page.html",
        "analyze none.onnx --data x.npy --html locked/page.html",
        "simulate none.onnx --data x.npy --output locked/out.npz",
        "export none.onnx locked",
        "convert m.onnx locked/out -t tidl --data none.npy",
    ],
)
def test_a_read_only_folder_is_found_before_the_inputs_are_read(monkeypatch, line):
    def deny(dir, **options):  # permission bits do not stop root
        if Path(dir).name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return create(dir=dir, **options)

    create = tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", deny)
    Path("locked").mkdir()
    Path("into_locked.onnx").symlink_to("locked/out.onnx")
    assert "Permission denied" in shell(line, 2)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("line", ["export m.onnx out -t tidl", "rewrite m.onnx out.onnx -t tidl"])
def test_a_signal_leaves_nothing_behind(folder, monkeypatch, line, name):
    number, before = getattr(signal, name), contents(folder)
    earlier = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    try:
        shell(line, 128 + number)
    finally:
        assert signal.signal(number, earlier) == signal.SIG_DFL
    assert contents(folder) == before


@pytest.mark.parametrize("line", ["rewrite custom.onnx out.onnx", "export custom.onnx out"])
def test_a_result_that_cannot_be_verified_exits_with_1_unless_that_is_waived(line):
    save_custom()
    assert "Magic" in shell(f"{line} -t tidl", 1)
    shell(f"{line} -t tidl --no-verify")


def test_quantize_and_convert_exit_with_1_after_an_unverified_rewrite():
    # Noise makes this model's logarithms NaN, and the data do not.
    text = """(float[1,3,16,16] x) => (y) <float[4,3,1,1] w, float shift={100}> {
        i = Identity(x) s = Sub(i, shift) l = Log(s) y = Conv(l, w) }"""
    onnx.save(model(text), "log.onnx")
    np.save("x.npy", inputs(16) + 104)
    for line in ("quantize log.onnx out.onnx", "convert log.onnx out --no-analysis"):
        assert "not verified" in shell(f"{line} -t tidl --data x.npy", 1)
        shell(f"{line} -t tidl --data x.npy --no-verify")


def test_an_unchanged_model_needs_no_verification():
    save_custom("(float[4] x) => (float[4] y) { y = acme.Magic(x) }")
    shell("rewrite custom.onnx out.onnx -t tidl")


def test_analyze_has_the_limit_on_threads_that_simulate_has():
    assert "1 to 256" in shell("analyze m.onnx -t tidl --data x.npy --threads 257", 2)
