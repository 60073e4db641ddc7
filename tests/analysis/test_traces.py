"""TIDL's files are written here by hand, as TI's documents and scripts describe them."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from planted import healthy, kinds, sqnr

import qopt
from qopt.cli import main

NAMES = ["image_netFormat", "/stem/Relu_output_0", "a name with spaces", "deep", "logits"]
FORMS = {
    "11": "tidl_trace_subgraph_0_{id:04}_0001_0001_00001_00003_00008x00004",
    "long": "tidl_trace{id:04}_0001_0001_00001_00003_00008x00004",
    "short": "tidl_trace{id:04}_00001_00003_00008x00004",
    "core": "C7x_1_tidl_trace_subgraph_0_{id:04}_0001_0001_00001_00003_00008x00004",
}
VALUES = np.random.default_rng(0).normal(0, 1, (len(NAMES), 3, 4, 8)).astype("<f4")


def run(folder, bits, form="11", values=VALUES, floats=True, first_id=1, named=True):
    folder.mkdir()
    for number, array in enumerate(values, first_id):
        stem = FORMS[form].format(id=number)
        if bits < 32:
            scale = np.float32(2 ** (bits - 1) / 4)
            codes = np.clip(np.rint(array * scale), -4 * scale, 4 * scale - 1).astype(
                f"<i{bits // 8}"
            )
            codes.tofile(folder / f"{stem}.y")
            array = codes / scale
        if floats:
            array.astype("<f4").tofile(folder / f"{stem}_float.bin")
    if named:
        lines = [f"{index} {index + first_id} {name} \n" for index, name in enumerate(NAMES)]
        (folder / "tempDir").mkdir()
        (folder / "tempDir/subgraph_0_tidl_net.bin.layer_info.txt").write_text("".join(lines))
    return folder


def broken_from(layer, noise=0.5):
    values = VALUES.copy()
    values[layer:] += np.random.default_rng(1).normal(0, noise, values[layer:].shape)
    return values


def first(report):
    return report.findings[0].kind, report.findings[0].tensor


@pytest.mark.parametrize("form", FORMS)
def test_the_first_layer_that_departs_is_named_across_forms_and_ids(tmp_path, form):
    a, b = run(tmp_path / "a", 32), run(tmp_path / "b", 8, form, broken_from(2), first_id=7)
    report = qopt.traces(a, b)
    assert first(report) == ("departs", NAMES[2])
    assert [layer.status for layer in report.layers] == ["close"] * 2 + ["departs"] * 3
    layer = report.layers[2]
    assert (layer.id_a, layer.id_b, layer.shape[-3:]) == (3, 9, [3, 4, 8])
    assert layer.sqnr_db == pytest.approx(sqnr(VALUES[2], broken_from(2)[2]), abs=0.1)
    assert not report.ok
    assert qopt.traces(a, b, min_sqnr=3).ok


@pytest.mark.parametrize(("bits", "floats"), [(16, True), (16, False), (32, True)])
def test_integer_files_alone_are_compared_by_fitting_their_scale(tmp_path, bits, floats):
    a = run(tmp_path / "a", bits, floats=floats)
    report = qopt.traces(a, run(tmp_path / "b", 8, floats=False))
    assert report.ok
    assert {layer.compared for layer in report.layers} == {"fitted"}
    assert min(layer.sqnr_db for layer in report.layers) > 35
    report = qopt.traces(a, run(tmp_path / "c", 8, values=broken_from(3), floats=False))
    assert first(report) == ("departs", "deep")


@pytest.mark.parametrize("floats", [True, False])
def test_between_device_and_host_one_step_counts(tmp_path, floats):
    host = run(tmp_path / "host", 8, floats=floats)
    report = qopt.traces(host, run(tmp_path / "same", 8, "core", floats=floats))
    assert (report.ok, {layer.status for layer in report.layers}) == (True, {"identical"})
    values = VALUES.copy()
    values[3, 0, 0, 0] += 1 / 32
    report = qopt.traces(host, run(tmp_path / "device", 8, values=values, floats=floats))
    assert first(report) == ("departs", "deep")
    assert report.layers[3].differing == pytest.approx(1 / 96)


def test_a_run_that_stopped_between_layers_or_within_one(tmp_path):
    a, b = run(tmp_path / "a", 32), run(tmp_path / "b", 8, values=VALUES[:3])
    report = qopt.traces(a, b)
    assert [(f.kind, f.message) for f in report.findings] == [
        ("stopped", "Run B stopped before 'deep'.")
    ]
    assert qopt.traces(b, a).findings[0].message == "Run A stopped before 'deep'."
    for file in b.glob("*_0_0003_*"):
        file.write_bytes(file.read_bytes()[:50])
    assert qopt.traces(a, b).findings[0].message == f"Run B stopped in {NAMES[2]!r}."


def test_a_short_file_in_the_middle_and_a_layer_of_another_size(tmp_path):
    a, b = run(tmp_path / "a", 32), run(tmp_path / "b", 32)
    next(b.glob("*_0_0002_*")).write_bytes(b"")
    file = next(b.glob("*_0_0004_*"))
    file.rename(str(file).replace("x00004", "x00002"))
    assert sorted(kinds(qopt.traces(a, b))) == ["sizes_differ", "truncated"]


def test_nan_departs_and_the_report_stays_json(tmp_path):
    values = VALUES.copy()
    values[1, 0, 0, 0] = np.nan
    a, b = run(tmp_path / "a", 32), run(tmp_path / "b", 32, values=values)
    for report in (qopt.traces(a, b), qopt.traces(b, a)):
        assert first(report) == ("departs", NAMES[1])
        json.dumps(report.to_dict(), allow_nan=False)
    assert qopt.traces(b, b).ok


def test_a_sudden_drop_above_the_limit_is_a_warning(tmp_path):
    report = qopt.traces(
        run(tmp_path / "a", 32), run(tmp_path / "b", 16, values=broken_from(3, 0.02))
    )
    assert (report.ok, first(report)) == (True, ("sudden_drop", "deep"))


def test_names_come_from_the_other_folder_or_the_option_or_are_ids(tmp_path):
    a, b = run(tmp_path / "a", 32), run(tmp_path / "b", 8, named=False)
    assert [layer.name for layer in qopt.traces(a, b).layers] == NAMES
    info = shutil.move(a / "tempDir", tmp_path / "artifacts")
    assert qopt.traces(a, b).layers[1].name == "data id 2"
    assert [layer.name for layer in qopt.traces(a, b, layer_info=info).layers] == NAMES
    (file,) = info.iterdir()
    file.write_text(file.read_text().replace("\n", "\r\n"), "utf-16", newline="")
    assert [layer.name for layer in qopt.traces(a, b, layer_info=[file, file]).layers] == NAMES


@pytest.mark.parametrize("forms", [("qopt", "qopt"), ("qopt", "tidl"), ("tidl", "tidl")])
def test_qopts_own_traces(tmp_path, forms):
    cases = {"a": healthy(), "b": healthy(), "c": healthy().scaled("branch", 40)}
    for (name, case), form in zip(cases.items(), (*forms, forms[1]), strict=True):
        qopt.simulate(
            case.qdq, case.feeds[:1], arithmetic="tidl", trace=tmp_path / name, trace_format=form
        )
    assert {layer.status for layer in qopt.traces(tmp_path / "a", tmp_path / "b").layers} == {
        "identical"
    }
    assert first(qopt.traces(tmp_path / "a", tmp_path / "c")) == ("departs", "branch")


def test_a_simulation_against_a_device_with_its_own_ids_converters_and_cpu_tail(tmp_path):
    case, device = healthy(), tmp_path / "device"
    qopt.simulate(case.qdq, case.feeds[:1], arithmetic="tidl", trace=tmp_path / "ours")
    seen = qopt.Simulator(case.qdq, "tidl").inspect(case.feeds[0])
    device.mkdir()
    layers = {"x": None, "x_netFormat": "x", "stem": "stem", "branch": "branch"}
    (device / "191_tidl_net.bin.layer_info.txt").write_text(
        "".join(f"{i} {i + 20} {n}\n" for i, n in enumerate(layers))
    )
    for number, name in list(enumerate(layers.values(), 20))[1:]:
        _, c, h, w = seen[name].data.shape
        seen[name].data.tofile(
            last := device / f"tidl_trace{number:04}_00001_{c:05}_{w:05}x{h:05}.y"
        )
    report = qopt.traces(tmp_path / "ours", device)
    assert [layer.name for layer in report.layers if layer.status == "identical"] == [
        "x",
        "stem",
        "branch",
    ]
    assert report.ok
    last.unlink()
    assert first(qopt.traces(tmp_path / "ours", device)) == ("stopped", "branch")


def test_the_command_answers_with_its_status_and_explains_bad_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(tmp_path / "a", 32), run(tmp_path / "b", 8, values=broken_from(3))

    def traces(*words):
        result = CliRunner().invoke(main, ["traces", *words], catch_exceptions=False)
        return result.exit_code, result.output

    assert traces("a", "a")[0] == 0
    status, text = traces("a", "b", "--html", "page.html")
    assert (status, "'deep' is the first layer that departs" in text) == (1, True)
    assert "is the first layer that departs" in (tmp_path / "page.html").read_text()
    assert json.loads(traces("a", "b", "--json")[1])["findings"][0]["tensor"] == "deep"

    def refused(message, *words):
        status, text = traces(*words)
        assert (status, message in text) == (2, True), text

    refused("is not a folder", "a", "nowhere")
    refused("holds no traces", "a", ".")
    refused("no layer_info.txt at", "a", "b", "--layer-info", "nowhere")
    refused("page.html:1: this is not", "a", "b", "--layer-info", "page.html")
    (tmp_path / "b" / (FORMS["short"].format(id=2) + ".y")).touch()
    refused("holds two runs", "a", "b")
    (tmp_path / "b/trace.json").write_text("[]")
    refused("is damaged", "a", "b")


def test_an_empty_layer_info_is_named(tmp_path):
    a, b = run(tmp_path / "a", 32, named=False), run(tmp_path / "b", 8, named=False)
    (a / "layer_info.txt").touch()
    with pytest.raises(qopt.QoptError, match=r"layer_info\.txt is empty"):
        qopt.traces(a, b)
