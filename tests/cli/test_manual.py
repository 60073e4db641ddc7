"""The manual's commands and programs run as they are written, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import click
import manual_files as files
import onnx
import pytest
from handed_models import command
from manual_files import ROOT
from tidl_stand_in import script_of

from qopt.cli import main

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(sh|console|python)\n(.*?)^```", re.S | re.M)
SCORE = re.compile(
    r"keeps (an estimated )?[\d.]+% of the (score|mAP|top-1)|agreement .* is [\d.]+%"
)
TUTORIAL_INPUTS = 32  # the fewest of which some are held back

# What each page's commands need.
HOW_TOS = {
    "camera-frames": files.classifier,
    "classifier-from-hugging-face": files.hub_classifier,
    "confirm-on-the-board": files.classifier,
    "depth-on-rvc4": files.rgbd,
    "detector-at-8-bits": files.detector,
    "pose-on-am62a": files.pose,
    "quantized-elsewhere": files.foreign_classifier,
    "rejected-nodes": files.thresholded_classifier,
    "retrain-in-ci": files.retrained_classifier,
    "yolo-on-hailo": files.yolo11,
    "yoloe-matmul1": files.yoloe,
}
OTHER_PAGES = {
    "README.md": files.yolox_nano,
    "docs/analyze.md": files.quantized_classifier,
    "docs/evaluate.md": files.quantized_classifier,
    "docs/export.md": files.quantized_classifier,
    "docs/hailo.md": files.hailo_files,
    "docs/python.md": files.classifier,
    "docs/quantize.md": files.classifier,
    "docs/rewrite.md": files.classifier,
    "docs/rule-language.md": files.classifier,
    "docs/rvc4.md": files.rgbd,
    "docs/simulate.md": files.quantized_classifier,
    "docs/traces.md": files.traced_classifier,
    "docs/verification.md": files.rewritten_classifier,
}
# By test_recipes.py, chips/test_own_target.py and released/test_released_programs.py.
RUN_ELSEWHERE = ("docs/recipes.md", "docs/targets.md", "docs/data.md", "docs/kernels.md")


class Reader:
    """Types a page's commands, and does by stand-ins what the page leaves to a vendor's tool."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.printed = monkeypatch, []

    def follow(self, page, prepare=dict):
        names = prepare() or {}
        for language, text in BLOCK.findall((ROOT / page).read_text("utf-8")):
            if named := re.match(r"# (\S+\.rules)\n", text):
                Path(named[1]).write_text(text)
            elif language == "python":
                exec(text, names)
            elif language == "sh":
                for line in text.replace("\\\n", " ").splitlines():
                    self.type(line)
            else:
                for step in re.split(r"^\$ ", text.replace("\\\n", " "), flags=re.M)[1:]:
                    line, *shown = step.splitlines()
                    assert_shows(self.type(line), shown)
        return self.printed

    def type(self, line):
        match shlex.split(line, comments=True):
            case ["qopt", *words]:
                self.printed.append(self._qopt(words))
                return self.printed[-1]
            case ["cd", folder]:
                self.monkeypatch.chdir(folder)
            case ["python", "examples/shapes.py", folder]:
                subprocess.run([sys.executable, ROOT / "examples/shapes.py", folder], check=True)
                for file in Path(folder).glob("*/*"):
                    if int(file.stem) >= TUTORIAL_INPUTS:
                        file.unlink()
            case ["python3", "out/photo.py" as script, *words]:
                subprocess.run([sys.executable, script, *words], check=True)
            case ["python3", "out/tidl.py", *words]:
                Path("traces").mkdir()
                script, runtime = script_of(Path("out"), Path("traces").resolve(), self.monkeypatch)
                runtime.alter = lambda result: result
                script.main(words)
            case ["python3", "out/record.py" as script, *words]:
                runpy.run_path(script)["main"](words)
            case ["make", target]:  # .ci/run runs these
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case words:  # `make test-wheel` runs that
                assert words == ["pip", "install", "."]

    def _qopt(self, words):
        if words[0] == "finish":
            self._run_vendors_tool(Path(words[1]), Path(words[2]))
        done = command(*words)
        assert done.exit_code in ((0, 1) if words[0] == "check" else (0,)), done.output
        return done.output

    def _run_vendors_tool(self, folder, result):
        assert str(result.relative_to(folder)) in (folder / "README.md").read_text()
        if result.suffix == ".har":
            files.parse_as_hailo_would(folder, result)
        else:
            result.parent.mkdir(parents=True)
            result.write_bytes(b"network")


def wording(line):
    """Figures and names depend on the model and the data, and the tests have smaller ones."""
    return " ".join(re.sub(r"'/\S+'|\d[\d.,]*(, \d+)*[kMG]?", "#", line).split())


def assert_shows(printed, shown):
    lines = map(wording, printed.splitlines())
    for line in shown:
        assert line == "..." or wording(line) in lines, f"{line}\nis not next in\n{printed}"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader(monkeypatch)


def how_to(reader, name):
    """Returns what its commands printed, the last of which must be a score."""
    printed = reader.follow(f"docs/howto/{name}.md", HOW_TOS[name])
    assert SCORE.search(printed[-1]), printed[-1]
    return printed


def test_tutorial(reader):
    reader.follow("docs/tutorial.md")
    assert Path("000.result.png").exists()


@pytest.mark.parametrize("page", OTHER_PAGES)
def test_page(reader, page):
    reader.follow(page, OTHER_PAGES[page])


def test_pose_on_am62a(reader):
    rewritten, converted, scored = how_to(reader, "pose-on-am62a")
    assert re.search(r"accepts all \d+ nodes, in 1 subgraph", rewritten)
    assert "division_by_reciprocal" in rewritten
    assert "SDK 10.1, AM62A" in converted
    assert "keypoint" in scored


def test_detector_at_8_bits(reader):
    analyzed, _, scored = how_to(reader, "detector-at-8-bits")
    assert "(16-bit " in analyzed
    assert "output_feature_16bit_names_list" in Path("out/options.json").read_text()
    assert "of the mAP" in scored


def test_yolo_on_hailo(reader):
    converted, _, scored = how_to(reader, "yolo-on-hailo")
    assert "cut off for the host" in converted
    assert len(onnx.load("out/model.onnx").graph.output) == 6
    assert "shortcut(" in Path("out/level1.alls").read_text()
    assert "Hailo's yolov8 decoder" in scored


def test_yoloe_matmul1(reader):
    checked, _, scored = how_to(reader, "yoloe-matmul1")
    layers = json.loads(Path("model.hn").read_text())["layers"]
    first = next(name for name, layer in layers.items() if layer["type"] == "matmul")
    assert f"= shortcut({first.split('/')[1]}, [" in checked
    assert "mask mAP" in scored


def test_depth_on_rvc4(reader):
    assert "keypoint" in how_to(reader, "depth-on-rvc4")[-1]
    ranges = json.loads(Path("out/overrides.json").read_text())["activation_encodings"]
    assert ranges["depth"][0]["bitwidth"] == 16
    assert tarfile.is_tarfile("out/model.tar.xz")


def test_classifier_from_hugging_face(reader):
    converted, scored = how_to(reader, "classifier-from-hugging-face")
    assert "from hub/preprocessor_config.json" in converted
    assert re.search(r"hub/model.onnx +100\.0", scored)  # the labels are its own answers


def test_rejected_nodes(reader):
    assert "rejects 1 Greater node" in how_to(reader, "rejected-nodes")[0]
    assert [node.op_type for node in onnx.load("out/tail.onnx").graph.node] == ["Greater"]


def test_camera_frames(reader):
    how_to(reader, "camera-frames")
    frame = onnx.load("out/model.onnx").graph.input[0].type.tensor_type
    assert (frame.elem_type, frame.shape.dim[3].dim_value) == (onnx.TensorProto.UINT8, 3)


def test_quantized_elsewhere(reader):
    assert "tidl arithmetic" in how_to(reader, "quantized-elsewhere")[-1]


def test_retrain_in_ci(reader):
    assert "the search was skipped" in how_to(reader, "retrain-in-ci")[1]


def test_confirm_on_the_board(reader):
    assert "Confirmed" in how_to(reader, "confirm-on-the-board")[-1]


def test_no_page_with_a_command_is_left_out():
    run = {"docs/tutorial.md", *OTHER_PAGES, *RUN_ELSEWHERE}
    run |= {
        f"docs/howto/{name}.md" for name in HOW_TOS if f"test_{name}".replace("-", "_") in globals()
    }
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text("utf-8"))
        if any(re.search(r"^(\$ )?qopt |\bqopt\.", text, re.M) for _, text in blocks):
            assert page.relative_to(ROOT).as_posix() in run


def commands(group=main):
    for found in group.commands.values():
        yield from commands(found) if isinstance(found, click.Group) else [found]


def test_the_examples_in_the_help_parse():
    for found in (main, *commands()):
        lines = re.findall(r"^ +qopt (.*)", found.help.partition("Example:")[2], re.M)
        assert lines
        for words in map(shlex.split, lines):
            chosen = main
            while isinstance(chosen, click.Group):
                chosen = chosen.commands[words.pop(0)]
            chosen.make_context(chosen.name, words)


def test_commands_in_the_text_have_the_options_that_it_gives_them():
    for page in PAGES:
        for name, rest in re.findall(r"`qopt ([a-z]+)([^`]*)`", page.read_text("utf-8")):
            flags = {"--help", *(flag for p in main.commands[name].params for flag in p.opts)}
            assert name == "rules" or set(re.findall(r"--[\w-]+", rest)) <= flags, (page, rest)


def test_scripts_and_make_targets_in_the_text_exist():
    targets = set(re.findall(r"[\w-]+", (ROOT / "Makefile").read_text()))
    for page in PAGES:
        text = page.read_text("utf-8")
        scripts = re.findall(r"\b(?:benchmarks|examples)/\w+\.(?:py|toml)", text)
        assert [name for name in scripts if not (ROOT / name).exists()] == [], page
        assert set(re.findall(r"`make ([\w-]+)", text)) <= targets, page


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for goal in re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = goal.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {goal.name}#{anchor}"
        for page in PAGES
        for goal, anchor in links(page)
        if not goal.exists() or (anchor and anchor not in anchors(goal))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {goal for goal, _ in links(page) if goal in PAGES} - set(reached)
    assert set(PAGES) - set(reached) == set()


def test_the_pages_that_the_source_names_exist():
    for file in (ROOT / "src/qopt").rglob("*.py"):
        for name in re.findall(r"\bdocs/[a-z-]+\.md", file.read_text("utf-8")):
            assert (ROOT / name).exists(), file
