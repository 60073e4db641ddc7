"""`confirm` on planted differences.

No tool of TI's or Hailo's is here, so record.py runs on stand-ins that answer in their documented
formats, with onnxruntime's numbers. qnn_confirm_checks.py has Qualcomm's real emulator.
"""

import contextlib
import io
import json
import re
import shutil
import sys
import types
import zipfile
from pathlib import Path

import head_models as heads
import numpy as np
import onnx
import pytest
from handed_models import (
    MEAN,
    PIXELS,
    STD,
    command,
    constants,
    depths,
    inputs,
    net,
    parsed,
    quantized,
    quantized_pose,
    read_json,
)
from oracle import model
from recorded_results import (
    confirmed,
    edited,
    found_as,
    kinds,
    record,
    tensors_of,
    with_fault,
)
from tidl_stand_in import script_of

import qopt
from qopt import tasks

REASON = "[PARSER] UNSUPPORTED: Kernel size 1x1 with this stride is not supported"
NODES = "files/tempDir/graphvizInfo.txt"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def detector_images(count=4):
    return np.random.default_rng(0).random((count, 3, heads.HEIGHT, heads.WIDTH), np.float32)


class Tidl:
    """A compiled folder, and TIDL's stand-in with the files that its compiler leaves."""

    def __init__(self, out, monkeypatch, given=None, data=None, **options):
        data = {"image": inputs(12)} if data is None else data
        qopt.export(given or quantized("tidl"), out, data=data, **options)
        (traces := out.parent / "traces").mkdir()
        script, self.runtime = script_of(out, traces, monkeypatch)
        script.main(["compile"])
        self.runtime.alter = lambda result: result
        self.out, self.traces, self.artifacts = out, traces, out / "artifacts/8bit"
        self.model = onnx.load(out / "model.onnx")
        self.partition()

    def partition(self, refused=()):
        """The nodes are numbered backwards: onnxruntime's order need not be the file's."""
        nodes = list(enumerate(reversed(self.model.graph.node)))
        allowed = [index for index, node in nodes if node.name not in refused]
        lines = [
            f"{index} {node.name} {node.op_type} outputAdjNodes 0 inputAdjNodes 0 diagInfo "
            + (REASON if node.name in refused else "")
            for index, node in nodes
        ]
        numbers = [1, len(allowed), *allowed]
        (self.artifacts / "allowedNode.txt").write_text("".join(f"{n}\n" for n in numbers))
        (self.artifacts / "tempDir/graphvizInfo.txt").write_text(
            "\n".join([str(len(nodes)), *lines])
        )

    def estimate(self, *microseconds):
        for number, time in enumerate(microseconds):
            folder = self.artifacts / f"tempDir/subgraph_{number}_tidl_net"
            folder.mkdir(exist_ok=True)
            rows = f"lyrNum, LyrType\n1, Conv\nTotal Network Time (us) = {time},\n"
            (folder / f"net_subgraph_{number}_tidl_net.bin.csv").write_text(rows)

    def compute_as(self, proto, layers=("r1", "r2", "c3", "r3", "pooled")):
        """With these numbers, and with these layers in its traces."""
        session = self.runtime.InferenceSession
        info = "".join(f"{number} {number} {name}\n" for number, name in enumerate(layers))
        (self.artifacts / "tempDir/subgraph_0_tidl_net.bin.layer_info.txt").write_text(info)

        def opened(path, settings, providers, provider_options):
            def run(names, feed):
                tensors = tensors_of(proto, feed)
                for number, name in enumerate(layers * ("debug_level" in provider_options[0])):
                    _, c, h, w = tensors[name].shape
                    stem = f"tidl_trace_subgraph_0_{number:04}_0001_0001_00001_{c:05}_{w:05}x{h:05}"
                    tensors[name].tofile(self.traces / f"{stem}_float.bin")
                return [tensors[name][None, None] for name in names or ()]

            npu = session(path, settings, providers, provider_options)
            npu.run = run
            return npu

        self.runtime.InferenceSession = opened


@pytest.fixture
def tidl(out, monkeypatch):
    return Tidl(out, monkeypatch)


def test_a_faithful_chip_is_confirmed(tidl, out):
    tidl.compute_as(tidl.model)
    (tidl.traces / "tidl_trace_of_another_run.y").touch()
    results = record(out, "--layers", "--inputs", 5)
    report = qopt.confirm(out, results)
    assert (report.ok, kinds(report), report.inputs) == (True, {}, 5)
    assert [layer.name for layer in report.layers] == ["r1", "r2", "c3", "r3", "pooled"]
    assert [path.name for path in tidl.traces.iterdir()] == ["tidl_trace_of_another_run.y"]
    done = command("confirm", out, results)
    assert done.exit_code == 0
    assert "on 5 calibration inputs" in done.output
    assert "10 on the NPU and 0 off it" in done.output
    assert json.loads(command("confirm", out, results, "--json").output)["version"] == 1


def test_a_refused_node_comes_with_the_vendors_reason(tidl, out):
    tidl.partition(refused=["conv3"])
    results = record(out)
    found = found_as(qopt.confirm(out, results), "refused")
    assert (found.nodes, found.reason) == (["conv3"], REASON)
    done = command("confirm", out, results)
    assert done.exit_code == 1
    assert REASON in done.output


def test_a_node_that_was_expected_on_the_cpu(out, monkeypatch):
    tidl = Tidl(out, monkeypatch, deny=["dense"])
    assert found_as(confirmed(out), "taken").nodes == ["dense"]
    tidl.partition(refused=["dense"])
    assert kinds(confirmed(out)) == {}


def test_the_demo_apps_artifacts_are_not_recorded(tidl, out, capsys):
    record(out, "--app", status=2)
    assert "compile without --app" in capsys.readouterr().err


def test_a_split_subgraph(tidl, out):
    _, count, *indices = (tidl.artifacts / "allowedNode.txt").read_text().split()
    numbers = [2, 3, *indices[:3], int(count) - 3, *indices[3:]]
    (tidl.artifacts / "allowedNode.txt").write_text("\n".join(map(str, numbers)))
    assert kinds(confirmed(out)) == {"subgraphs": "warning"}


def test_a_wrong_layer_is_found_before_all_that_it_spoils(tidl, out):
    tidl.compute_as(with_fault(tidl.model, "conv3"))
    report = confirmed(out, "--layers")
    assert not report.ok
    assert found_as(report, "layer").nodes == ["conv3"]
    assert [layer.departs for layer in report.layers] == [False, False, True, True, True]
    assert "'scores' is noisier" in found_as(report, "outputs").message


def test_traces_without_names_cost_only_a_note(tidl, out):
    tidl.compute_as(tidl.model)
    (tidl.artifacts / "tempDir/subgraph_0_tidl_net.bin.layer_info.txt").unlink()
    report = confirmed(out, "--layers")
    assert (report.ok, report.layers) == (True, [])
    assert "the trace has no layer_info.txt" in report.notes[0]


def test_a_lost_score(tidl, out):
    tidl.runtime.alter = lambda result: -result
    report = confirmed(out)
    assert kinds(report) == {"outputs": "error", "score": "error"}
    assert report.score.score < 10 < 90 < report.score.foreseen
    assert kinds(confirmed(out, "--inputs", 1))["score"] == "error"


@pytest.mark.parametrize(
    ("alter", "kind"),
    [(lambda result: result * np.nan, "outputs"), (lambda result: result[:, :3], "shape")],
)
def test_broken_outputs(tidl, out, alter, kind):
    tidl.runtime.alter = alter
    report = confirmed(out)
    assert kinds(report)[kind] == "error"
    json.dumps(report.to_dict(), allow_nan=False)


def test_the_compilers_time_is_summed_and_held_to_the_range(tidl, out):
    low, high = read_json(out / "qopt.json")["foreseen"]["milliseconds"]
    tidl.estimate(500 * low, 500 * high)
    report = confirmed(out)
    assert (kinds(report), report.time.estimated) == ({}, pytest.approx((low + high) / 2))
    tidl.estimate(500 * low, 5000 * high)
    assert kinds(confirmed(out)) == {"time": "warning"}


def test_a_board_is_timed(tidl, out, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    report = confirmed(out)
    assert "on the board" in report.source
    assert report.time.measured > 0


def test_a_crash_is_saved_with_the_partition(tidl, out):
    tidl.partition(refused=["conv3"])
    tidl.runtime.alter = lambda result: 1 / 0
    report = confirmed(out, status=1)
    assert kinds(report) == {"failure": "error", "refused": "error"}
    assert "ZeroDivisionError" in found_as(report, "failure").reason


@pytest.mark.parametrize("make", [heads.yolov8, heads.ssd])
def test_tidls_detection_layer_is_scored(out, monkeypatch, make):
    tidl = Tidl(out, monkeypatch, make(), detector_images(), target="tidl", score_threshold=0.05)
    assert (out / "meta_arch.prototxt").exists()
    report = confirmed(out)
    assert (kinds(report), report.score.score) == ({}, pytest.approx(100, abs=1))
    # The layer's rows are in no order, and unused ones may lie among them.
    tidl.runtime.alter = lambda rows: np.concatenate([0 * rows[:3], rows[::-1]])
    assert confirmed(out).score == report.score
    tidl.runtime.alter = lambda rows: rows + 500 * (np.arange(rows.shape[-1]) < 4) * (rows.ndim - 1)
    assert kinds(confirmed(out)) == {"score": "error"}


def test_inputs_without_objects_confirm_nothing(out, monkeypatch):
    Tidl(out, monkeypatch, heads.yolov8(), detector_images(), target="tidl", score_threshold=0.999)
    report = confirmed(out)
    assert kinds(report) == {"unchecked": "error"}
    assert "the float model finds nothing" in report.disagreements[0].message


def test_the_bug_report_has_the_nodes_but_no_weights_data_or_paths(tidl, out, tmp_path):
    tidl.compute_as(with_fault(tidl.model, "conv2"))
    error = "ValueError: '/home/ann/secret plan/m.onnx' gave [0.1234 -5.678] at dense\n[9.87]"
    results, path = edited(record(out, "--layers"), error=error), tmp_path / "bug.json"
    for _ in range(2):
        assert command("confirm", out, results, "--report", path).exit_code == 1
    by_kind = {found["kind"]: found for found in read_json(path)["disagreements"]}
    assert by_kind["failure"]["reason"] == "ValueError: 'PATH' gave [...] at dense"
    conv, clip = by_kind["layer"]["nodes"]
    assert (conv["attributes"]["pads"], clip["op"]) == ([1, 1, 1, 1], "Clip")
    assert conv["inputs"][1] == {"type": "float32", "shape": [8, 8, 3, 3], "constant": True}
    assert path.stat().st_size < 8000
    assert len(re.findall(r"\d\.\d\d", path.read_text())) < 8
    assert not any(f"{w:.4f}"[:-1] in path.read_text() for w in constants(net())["w2"].ravel()[:9])
    for other in (results, out / "options.json"):
        with pytest.raises(qopt.QoptError, match="not an earlier report"):
            qopt.confirm(out, results, report=other)


def test_a_missing_or_cut_off_file_gets_a_clear_error(tidl, out, tmp_path):
    content, cut = record(out).read_bytes(), tmp_path / "cut"
    for length in (0, 2, 100, len(content) // 2, len(content) - 1):
        cut.write_bytes(content[:length])
        with pytest.raises(qopt.QoptError, match="cut off"):
            qopt.confirm(out, cut)
    cut.write_bytes(content[:3000] + bytes(200) + content[3200:])
    for path, cause in (
        (cut, "is damaged"),
        (tmp_path / "none.zip", "does not exist"),
        (out, "is a folder"),
        (out / "model.onnx", "not a results file"),
        (out / "calibration/0000.npz", "not a results file"),
    ):
        done = command("confirm", out, path)
        assert (done.exit_code, cause in done.output) == (2, True), done.output


def test_faulty_contents_get_a_clear_error(tidl, out):
    results, nodes = record(out), (tidl.artifacts / "tempDir/graphvizInfo.txt").read_text()
    (run, *_) = json.loads(zipfile.Path(results, "results.json").read_text())["runs"]
    np.save(words := io.BytesIO(), np.array(["a"]))
    for members, about, cause in (
        ({}, {"version": 2, "runs": "in a new form"}, "a newer qopt"),
        ({}, {"runs": 3}, "is damaged"),
        ({}, {"models": {"model.onnx": 1}}, "another folder"),
        ({}, {"runs": [], "files": []}, "nothing to compare"),
        ({}, {"runs": [run | {"inputs": run["outputs"]}]}, "no input 'image'"),
        ({run["outputs"]["scores"]: None}, {}, "is damaged"),
        ({run["outputs"]["scores"]: words.getvalue()}, {}, "no numbers"),
        ({"files/allowedNode.txt": "1\n9\n0\n"}, {}, "allowedNode.txt in .* is cut off"),
        ({NODES: nodes[: len(nodes) // 2]}, {}, "graphvizInfo.txt in .* is cut off"),
        ({NODES: re.sub(r"(?m)^(\d+) ", r"\1 other_", nodes)}, {}, "names no node"),
    ):
        with pytest.raises(qopt.QoptError, match=cause):
            qopt.confirm(out, edited(results, members, **about))
    assert qopt.confirm(out, edited(results, {NODES: nodes.replace("\n", "\r\n")}, later=1)).ok


def test_record_keeps_an_earlier_file_and_says_what_is_missing(tidl, out, capsys):
    first = record(out)
    first.rename(taken := first.with_name("results1.zip"))
    content = taken.read_bytes()
    assert record(out, status=2) == taken
    assert taken.read_bytes() == content
    taken.unlink()
    assert not record(out, "--bits", 16, status=2).exists()
    assert "run `tidl.py compile` with the same options" in capsys.readouterr().err
    assert not qopt.confirm(out, record(out, "--data", out / "calibration")).on_calibration_data


@pytest.mark.parametrize("name", ["tidl", "hailo", "rvc4", "converted"])
def test_a_released_folder_gets_a_clear_message(name):
    done = command("confirm", Path(__file__).parents[1] / "released/118dd65" / name, "results.zip")
    assert done.exit_code == 2
    assert "an earlier qopt wrote it" in done.output


class Hailo:
    """The Dataflow Compiler and HailoRT, as the Model Zoo and Hailo's examples call them."""

    def __init__(self, out, monkeypatch, prepare):
        self.proto, self.prepare, self.refusal = onnx.load(out / "model.onnx"), prepare, None
        parsed(out, out / "model.hn")
        self.network = read_json(out / "model.hn")
        self.results = lambda tensors: [nhwc(tensors[v.name]) for v in self.proto.graph.output]
        (out / "optimized.har").touch()
        (out / "model.hef").touch()
        contexts = types.SimpleNamespace(SDK_QUANTIZED="quantized")
        modules = {
            "hailo_sdk_client": {"ClientRunner": lambda **_: self, "InferenceContext": contexts},
            "tensorflow": {"function": lambda function: function},
        }
        for name, content in modules.items():
            monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**content))

    def tensors(self, frame):
        image = np.float32(self.prepare(frame).transpose(2, 0, 1)[None])
        return tensors_of(self.proto, {self.proto.graph.input[0].name: image})

    def translate_onnx_model(self, path, name, start_node_names, end_node_names):
        assert (start_node_names, end_node_names) == (["image"], ["dense"])
        if self.refusal:
            raise type("ParsingWithRecommendationException", (Exception,), {})(self.refusal)

    def get_hn_dict(self):
        return self.network

    def infer_context(self, kind):
        return contextlib.nullcontext(kind)

    def infer(self, context, data, batch_size):
        results = [self.results(self.tensors(frame)) for frame in data]
        stacks = [np.concatenate(output) for output in zip(*results, strict=True)]
        return stacks if stacks[1:] else stacks[0]

    def get_keras_model(self, context):
        return types.SimpleNamespace(_model=self)

    def compile(self, save_interlayer):
        self.saved = save_interlayer

    def __call__(self, data):
        """Equalization gives each channel a factor."""
        tensors, self.interlayer_tensors = self.tensors(data[0]), {}
        results = {node.name: node.output[0] for node in self.proto.graph.node}
        results |= {"conv3": "c3"}
        for name in self.saved:
            if tensor := results.get(self.network["layers"][name]["original_names"][-1]):
                array = nhwc(tensors[tensor])
                self.interlayer_tensors[name] = array * (
                    1 + np.arange(array.shape[-1]) * (array.ndim == 4)
                )


def nhwc(array):
    return array.transpose(0, 2, 3, 1) if array.ndim == 4 else array


@pytest.fixture
def hailo(out, monkeypatch):
    qopt.convert(
        net(), out, "hailo", data={"image": inputs()}, **PIXELS, swap_rb=True, effort="plain"
    )
    return Hailo(out, monkeypatch, lambda frame: (frame[..., ::-1] - MEAN) / STD)


def test_hailos_emulator_is_compared_behind_the_scripts_normalization(hailo, out):
    report = confirmed(out, "emulator", "--layers")
    assert kinds(report) == {}
    assert report.outputs[0].sqnr_db > 80 > report.outputs[0].foreseen_db
    assert {"r1", "r2", "c3"} <= {layer.name for layer in report.layers}
    hailo.proto = with_fault(hailo.proto, "conv2")
    assert found_as(confirmed(out, "emulator", "--layers"), "layer").nodes == ["conv2", "relu6"]


def test_a_wrong_normalization_shows_at_the_first_layer(hailo, out):
    hailo.prepare = lambda frame: (frame - MEAN) / STD
    found = found_as(confirmed(out, "emulator", "--layers"), "layer")
    assert "prepares the input" in found.remedy


def test_layers_that_the_tool_will_not_give_cost_only_a_note(hailo, out):
    hailo.get_keras_model = None
    report = confirmed(out, "emulator", "--layers")
    assert report.ok
    assert "the layers could not be saved" in report.notes[0]


def test_hailos_parser_gives_its_reasons(hailo, out):
    assert "The placement is confirmed" in command("confirm", out, record(out, "parser")).output
    hailo.refusal = (
        "Parsing failed. The errors found in the graph are:\n"
        " UnsupportedShuffleLayerError in op flatten: Failed to determine type of layer\n"
        "Please try to parse the model again, using these end node names: pool"
    )
    found = found_as(confirmed(out, "parser", status=1), "refused")
    assert found.nodes == ["flatten"]
    assert found.reason == "UnsupportedShuffleLayerError: Failed to determine type of layer"


def test_a_layer_that_the_parser_dropped(hailo, out):
    layers = hailo.network["layers"]
    del layers[next(name for name in layers if "dense" in name)]
    assert found_as(confirmed(out, "parser"), "refused").nodes == ["dense"]


def test_a_part_between_the_hosts_front_and_tail(out, monkeypatch):
    text = """(float[1,3,8,8] x) => (y) <float[8,3,3,3] u, float[8,8,3,3] v> {
        [wave] s = Sin(x) [first] a = Conv(s, u) [relu] r = Relu(a) [last] b = Conv(r, v)
        y = Cos(b) }"""
    data = np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype(np.float32)
    qdq = qopt.quantize(model(text), data, "hailo", effort="plain", precision="int8").model
    exported = qopt.export(qdq, out, data=data)
    assert {"front.onnx", "tail.onnx"} <= set(exported.files)
    assert [layer.name for layer in exported.speed.layers] == ["first", "last"]
    hailo = Hailo(out, monkeypatch, lambda frame: frame)
    report = confirmed(out, "emulator")
    assert (kinds(report), report.outputs[0].foreseen_db > 20) == ({}, True)
    hailo.proto = with_fault(hailo.proto, "last")
    assert kinds(confirmed(out, "emulator")) == {"outputs": "error", "score": "error"}


@pytest.mark.parametrize(("listed", "expected"), [(True, set()), (False, {"outputs"})])
def test_hailos_outputs_are_found_by_their_nodes(out, monkeypatch, listed, expected):
    proto = heads.built(lambda n: [n.conv(n.features(8), 3), n.conv(n.features(8), 3)])
    qopt.export(proto, out, "hailo", data=detector_images(), task="unknown")
    hailo = Hailo(out, monkeypatch, lambda frame: frame)
    in_order, layers = hailo.results, hailo.network["layers"]
    hailo.results = lambda tensors: in_order(tensors)[::-1]
    last = [layer["input"][0] for layer in layers.values() if layer["type"] == "output_layer"]
    hailo.network["net_params"] = {"output_layers_order": last[::-1] if listed else []}
    assert kinds(confirmed(out, "emulator")).keys() - {"score"} == expected


def hailort(monkeypatch, answer):
    """`answer` gives the only output for a frame."""
    port = types.SimpleNamespace(shape=[1], set_format_type=lambda kind: None)
    bound = types.SimpleNamespace(get_buffer=lambda: answer(bound.frame))
    bound.set_buffer = lambda frame: setattr(bound, "frame", frame)
    bindings = types.SimpleNamespace(input=lambda name: bound, output=lambda name: bound)
    configured = types.SimpleNamespace(
        create_bindings=lambda output_buffers: bindings, run=lambda all_bindings, timeout: None
    )
    network = types.SimpleNamespace(
        input_names=["model/input_layer1"],
        output_names=["model/last"],
        input=lambda name: port,
        output=lambda name: port,
        configure=lambda: contextlib.nullcontext(configured),
    )

    def device(settings):
        return contextlib.nullcontext(
            types.SimpleNamespace(create_infer_model=lambda path: network)
        )

    device.create_params = types.SimpleNamespace
    package = types.SimpleNamespace(
        VDevice=device,
        FormatType=types.SimpleNamespace(UINT8=1, FLOAT32=2),
        HailoSchedulingAlgorithm=types.SimpleNamespace(ROUND_ROBIN=1),
    )
    monkeypatch.setitem(sys.modules, "hailo_platform", package)


def test_a_hailo_device_is_compared_and_timed(hailo, out, monkeypatch):
    hailort(monkeypatch, lambda frame: hailo.tensors(frame)["scores"][0])
    report = confirmed(out, "device")
    assert (kinds(report), report.time.measured > 0) == ({}, True)


@pytest.mark.parametrize(("shift", "expected"), [(0, {}), (0.5, {"score": "error"})])
def test_hailorts_boxes_are_scored(out, monkeypatch, shift, expected):
    proto, size = heads.yolov8(), np.array([heads.HEIGHT, heads.WIDTH] * 2)
    qopt.export(proto, out, "hailo", data=detector_images(), score_threshold=0.05)
    head = tasks.recognize(heads.graph_of(proto))
    (out / "model.hef").touch()

    def boxes_by_class(frame):
        outputs = tensors_of(proto, {proto.graph.input[0].name: frame.transpose(2, 0, 1)[None]})
        (found,) = tasks.decode(head, outputs, tasks.Thresholds(0.05, 0.7, 300))
        rows = np.column_stack([found.boxes[:, [1, 0, 3, 2]] / size + shift, found.scores])
        return [rows[found.classes == number] for number in range(3)]

    hailort(monkeypatch, boxes_by_class)
    assert kinds(confirmed(out, "device")) == expected


def test_an_rvc4_gets_frames_and_codes_and_may_answer_channels_last(out, monkeypatch):
    qopt.export(quantized_pose(), out, data={"image": inputs(3), "depth": depths(3)})
    shutil.copy(out / "config.json", out / "model.tar.xz")
    proto, sent = onnx.load(out / "model.onnx"), {}
    (encoding,) = read_json(out / "overrides.json")["activation_encodings"]["depth"]

    class Message:
        Type = types.SimpleNamespace(RGB888i="RGB")

        def __getattr__(self, name):
            return lambda *given, **_: self.__dict__.update({name[3:].lower(): given})

    def answer(timeout):
        assert (sent["image"].type, sent["depth"].tensor[1].dtype) == (("RGB",), np.uint16)
        feed = {
            "image": sent["image"].data[0].reshape(1, 16, 16, 3),
            "depth": (sent["depth"].tensor[1] + float(encoding["offset"])) * encoding["scale"],
        }
        tensors = tensors_of(
            proto, {n: np.float32(a.transpose(0, 3, 1, 2)) for n, a in feed.items()}
        )
        return types.SimpleNamespace(
            getAllLayerNames=lambda: ["heat", "distance"],
            getTensor=lambda name, dequantize: nhwc(tensors[name]),
        )

    def port(name):
        queue = types.SimpleNamespace(send=lambda message: sent.update({name: message}))
        return types.SimpleNamespace(createInputQueue=lambda: queue)

    network = types.SimpleNamespace(
        setNNArchive=lambda archive: None,
        inputs={name: port(name) for name in ("image", "depth")},
        out=types.SimpleNamespace(createOutputQueue=lambda: types.SimpleNamespace(get=answer)),
    )
    pipeline = types.SimpleNamespace(create=lambda kind: network, start=lambda: None)
    depthai = types.SimpleNamespace(
        __version__="3",
        Pipeline=lambda: contextlib.nullcontext(pipeline),
        node=types.SimpleNamespace(NeuralNetwork=None),
        NNArchive=str,
        ImgFrame=Message,
        NNData=Message,
        ImgTransformation=max,
        TensorInfo=types.SimpleNamespace(DataType=types.SimpleNamespace(U16F=1)),
    )
    monkeypatch.setitem(sys.modules, "depthai", depthai)
    report = confirmed(out, "device")
    assert (kinds(report), len(report.outputs)) == ({}, 2)


def test_an_export_shows_the_time_and_what_16_bits_cost(out, tmp_path):
    onnx.save(net(), path := tmp_path / "net.onnx")
    done = command("export", path, out, "--target", "tidl", "--precision", "int16")
    assert re.search(r"take [\d.]+ to [\d.]+ ms for a frame \([\d,]+ to [\d,]+ frames", done.output)
    assert re.search(r"take 1\.\d\d times as long as in 8 bits", done.output)
    done = command("export", path, tmp_path / "hailo", "--target", "hailo", "--json")
    speed = json.loads(done.output)["speed"]
    assert (speed["milliseconds"], speed["relative_cost"]) == (None, 1)
    assert [layer["name"] for layer in speed["layers"][:3]] == ["conv1", "conv2", "conv3"]


def test_nodes_off_the_npu_take_none_of_its_time(out):
    report = qopt.export(net(), out, "tidl", deny=["dense"])
    assert "dense" not in {layer.name for layer in report.speed.layers}
