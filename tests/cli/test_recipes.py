"""Options from a TOML file, and the recipe that `convert` writes."""

import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from handed_models import STD, command, contents, inputs, net, photos, read_json, scores

import qopt
from qopt.cli import main
from qopt.quant import choosing

GIVEN = "--data photos --mean 120,110,100 --std 60 --no-analysis"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(net(), "model.onnx")
    photos(tmp_path / "photos")
    Path("ci").mkdir()
    return tmp_path


def shell(line, status=0):
    done = command(*line.split())
    assert done.exit_code == status, done.output
    return done.output


def read(text, name="convert"):
    Path("ci/r.toml").write_text(text)
    return qopt.read_recipe("ci/r.toml", name)


def lasting(name):
    found = contents(Path(name))
    return {k: v for k, v in found.items() if k not in ("report.json", "report.html", "qopt.json")}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("sdk = 2.40\nTarget = 'rvc4'", {"sdk": "2.40", "target": "rvc4"}),
        ("keep = '98%'\nmax_16bit = 0.25", {"keep": 0.98, "max_16bit": 0.25}),
        ("nms = false\nno-verify = true\ncut-tail = false", {"nms": False, "verify": False, "cut_tail": False}),
        ("mean = [1, 2.5, 3]\nstd = {x = 255}", {"mean": [1, 2.5, 3], "std": {"x": [255]}}),
        ("shape = 'x=1,3'\nrange.y = [-1, 1e-9]", {"shapes": {"x": [1, 3]}, "ranges": {"y": (-1, 1e-9)}}),
        ("anchors = [[[1, 2], [3, 4]], [5, 6]]", {"anchors": [[[1, 2], [3, 4]], [[5, 6]]]}),
        ("end = 'a b'\nstart = ['c', 7]", {"end": ("a b",), "start": ("c", "7")}),
        ("data = '..\\photos'\nlabels = 'l.csv'", {"data": "photos", "labels": "ci/l.csv"}),
        ("data = ['a=x', 'b=/y']\nrules = 'my.rules'", {"data": {"a": "ci/x", "b": "/y"}, "rules": ("ci/my.rules",)}),
        ("keep = 0.5\nthreads = 2\n[convert]\nkeep = 0.75\n[evaluate]\nkeep = 1", {"keep": 0.75}),
    ],
)  # fmt: skip
def test_values(text, wanted):
    assert read(text) == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("taget = 'tidl'", "did you mean 'target'"),
        ("[convert]\nthreads = 2", "unknown key 'threads'"),
        ("format = 2", "upgrade qopt"),
        ("target = tidl", "line 1"),
        ("cut-tail = 'false'", "true or false"),
        ("soc = ['a', 'b']", "give one value"),
        ("nms = true\nno-nms = true", "twice"),
        ('data = "photos\\new"', "single quotes"),
        ("model = 'm.onnx'", "on the command line"),
    ],
)
def test_mistakes(text, message):
    Path("r.toml").write_text(text)
    assert message in shell("convert model.onnx out --recipe r.toml", 2)


def test_a_flag_wins_and_keys_of_other_commands_are_named():
    read("target = 'tidl'\nsoc = 'AM62A'\nkeep = 0.9\nhtml = 'page.html'")
    said = shell("check model.onnx --recipe ci/r.toml --soc AM68A")
    assert ("AM68A" in said, "AM62A" in said, "does not use 'keep'" in said) == (True, False, True)
    assert Path("ci/page.html").exists()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ("-t rvc4 --min-sqnr 52 --effort best", "fitted"),
        ("-t tidl --max-16bit 1 --precision pooled=int16 --resize crop:0.9", "nearest"),
        ("-t hailo --max-16bit 1 --fold-preprocessing --no-nms", "nearest"),
    ],
)
def test_the_written_recipe_gives_the_same_bytes_without_a_search(monkeypatch, options, weights):
    first = command(*f"convert model.onnx out {GIVEN} {options}".split())
    recipe = tomllib.loads(Path("out/recipe.toml").read_text())
    assert (recipe["data"], recipe["chosen-weights"]) == ("../photos", weights)
    assert recipe["chosen-16bit"]
    monkeypatch.delattr(choosing.Chooser, "choose")
    monkeypatch.chdir("ci")
    shell("convert ../model.onnx ../again --recipe ../out/recipe.toml", first.exit_code)
    assert lasting("../again") == lasting("../out")


def test_a_recorded_choice_is_still_measured():
    shell(f"convert model.onnx out -t rvc4 {GIVEN} --min-sqnr 30")
    retrained = net()  # its outputs lose their offset, and keep their noise
    bias = next(tensor for tensor in retrained.graph.initializer if tensor.name == "b4")
    offset = scores(retrained, (inputs() * np.float32(STD).reshape(3, 1, 1)) / 60).mean(0)
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) - offset, "b4"))
    onnx.save(retrained, "new.onnx")
    said = shell("convert new.onnx a --recipe out/recipe.toml", 1)
    assert "30 dB was not reached; without chosen-16bit" in said
    read("target = 'rvc4'\ndata = '../photos'\nchosen-16bit = ['gone']\nno-analysis = true")
    assert "'gone', which the model no longer has" in shell(
        "convert new.onnx b --recipe ci/r.toml", 2
    )
    assert "not used" in shell("convert new.onnx b --recipe ci/r.toml --precision int8")
    assert read_json(Path("b/report.json"))["quantize"]["wide"]["tensors"] == []


def test_python_objects_are_named_and_given_again():
    qopt.convert("model.onnx", "out", "rvc4", data=inputs(), analysis=False, std=np.float32(2))
    assert "`data` was a Python object" in Path("out/recipe.toml").read_text()
    qopt.convert("model.onnx", "again", data=inputs(), **qopt.read_recipe("out/recipe.toml"))
    assert Path("again/quantized.onnx").read_bytes() == Path("out/quantized.onnx").read_bytes()


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    Path("team.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines():
        assert command(*shlex.split(line)[1:]).exit_code == 0
    assert lasting("again") == lasting("out")


@pytest.mark.parametrize(
    "line",
    [
        "quantize model.onnx ci/r.toml --recipe ci/r.toml",
        "quantize model.onnx q.onnx --recipe ci/r.toml --save-stats ci/r.toml",
        "quantize model.onnx ci/names.txt --recipe ci/r.toml --class-names ci/names.txt",
        "quantize model.onnx ci/names.txt --recipe ci/r.toml --labels ci/names.txt",
        "quantize model.onnx ci/names.txt --recipe ci/r.toml --labels ci",
        "evaluate model.onnx --recipe ci/r.toml --labels ci --html ci/names.txt",
        "analyze model.onnx --recipe ci/r.toml --html ci/r.toml",
        "convert model.onnx ci --recipe ci/r.toml",
        "convert model.onnx ci -t tidl --data photos --labels ci/names.txt",
        "export model.onnx ci -t tidl --class-names ci/names.txt",
    ],
)
def test_no_result_replaces_labels_class_names_or_a_recipe(folder, line):
    read("target = 'tidl'\ndata = '../photos'")
    Path("ci/names.txt").write_text("a\nb\nc\nd\ne\n")
    before = contents(folder)
    assert re.search("would destroy|is read|not a web page", shell(line, 2))
    assert contents(folder) == before


def test_help_shows_each_option_once_in_its_group():
    for name, found in main.commands.items():
        listed = re.findall(
            r"^  (?:-\w, )?(--[\w-]+)", shell(f"{name} --help").split("Example:")[-1], re.M
        )
        flags = [p.opts[0] for p in found.params if p.opts[0].startswith("--")]
        assert sorted(listed) == sorted([*flags, "--help"])
    assert re.search(r"Example:.*\nChip:\n  -t, --target.*\nInputs:", shell("convert -h"), re.S)
