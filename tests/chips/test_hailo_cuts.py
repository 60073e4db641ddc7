"""Where a chip without a CPU fallback needs a model cut."""

import shlex

import head_models
import onnx
import pytest
from click.testing import CliRunner
from oracle import assert_close, feeds_for, model, run
from yolo_models import TASKS, yolo

import qopt
from qopt.cli import main


def producers(proto, tensors):
    return {node.name for node in proto.graph.node if node.output[0] in tensors}


def run_in_turn(result, feeds):
    for part in (result.model, result.tail):
        given = {info.name: feeds[info.name] for info in part.graph.input}
        names = [info.name for info in part.graph.output]
        feeds = feeds | dict(zip(names, run(part, given), strict=True))
    return feeds


@pytest.mark.parametrize("joined_per_level", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_yolo_is_cut_at_its_head_convolutions(task, joined_per_level):
    original, ends = yolo(task, joined_per_level)
    assert len(ends) == {"detect": 6, "segment": 10}.get(task, 9)
    cut = qopt.check(original, "hailo").cut
    assert (cut.start_nodes, set(cut.end_nodes)) == ([], producers(original, ends))

    result = qopt.rewrite(original, "hailo", cut_tail=True)
    assert {info.name for info in result.model.graph.output} == set(ends)
    assert (result.report.ok, result.report.after.cut) == (True, None)
    feeds = feeds_for(original)
    found = run_in_turn(result, feeds)
    assert_close([found[info.name] for info in original.graph.output], run(original, feeds))


@pytest.mark.parametrize(
    ("make", "ends"),
    [
        (head_models.yolov5, ["Conv"]),
        (head_models.yolox, ["Conv", "Sigmoid", "Sigmoid"]),
        (head_models.nanodet, ["Conv"]),
        (head_models.ssd, ["Conv", "Conv"]),
    ],
)
def test_other_detectors_end_where_the_model_zoos_do(make, ends):
    graph = qopt.rewrite(make(), "hailo", cut_tail=True, verify=False).model.graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    assert sorted(makers[info.name] for info in graph.output) == sorted(ends * 3)


def test_the_hosts_part_is_not_rewritten_for_the_chip():
    original, _ = yolo("detect", joined_per_level=True)
    tail = qopt.rewrite(original, "hailo", cut_tail=True, verify=False).tail
    assert {node.name for node in tail.graph.node} <= {node.name for node in original.graph.node}


def test_levels_joined_in_the_middle_of_a_model_are_no_head():
    original = model("""(float[1,3,4,4] x) => (y)
        <float[2,3,1,1] w, int64[3] s={1,2,-1}, float[20,64] big> {
        a = Conv(x, w) b = Conv<strides=[2,2]>(x, w) p = Reshape(a, s) q = Reshape(b, s)
        c = Concat<axis=2>(p, q) y = MatMul(c, big) }""")
    assert "cut" not in {node.status for node in qopt.check(original, "hailo").cpu_nodes}


def test_shape_computations_force_no_cut():
    original = model("""(float[1,4,2,2] x) => (y) <int64[1] rest={-1}> {
        r = Relu(x) n = Shape<end=1>(r) s = Concat<axis=0>(n, rest) f = Reshape(r, s)
        [last] t = Tanh(f) y = Sin(t) }""")
    assert qopt.check(original, "hailo").cut.end_nodes == ["last"]


def test_a_refused_first_node_gives_start_nodes_that_rewrite_takes():
    original = model(
        "(float[1,8] x) => (y) { s = Sin(x) [a] r = Relu(s) [b] t = Tanh(r) y = Cos(t) }"
    )
    cut = qopt.check(original, "hailo").cut
    assert (cut.start_nodes, cut.end_nodes, cut.host_nodes) == (["a"], ["b"], 2)
    assert qopt.rewrite(original, "hailo", start=cut.start_nodes, end=cut.end_nodes).report.ok


WEIGHTS = "<float[4,4,1,1] small, float[4,4,3,3] w>"
BIG = "Conv<pads=[1,1,1,1]>"


@pytest.mark.parametrize(
    ("body", "starts", "ends"),
    [
        (f"[a] p = {BIG}(x, w) s = Sin(p) [b] y = Conv(s, small)", [], ["a"]),
        (f"[a] p = Conv(x, small) s = Sin(p) [b] y = {BIG}(s, w)", ["b"], ["b"]),
        # The Add reads from the host, so the Relu before it cannot be on the chip.
        (f"s = Sin(x) [r] r = Relu(s) [j] q = Add(r, s) [b] y = {BIG}(q, w)", ["j"], ["b"]),
        (f"s = Sin(x) [a] p = {BIG}(s, w) [b] y = Add(p, x)", ["x", "a"], ["b"]),
    ],
)
def test_the_chip_gets_the_part_with_most_of_the_work(body, starts, ends):
    original = model(f"(float[1,4,6,6] x) => (y) {WEIGHTS} {{ {body} }}", opset=17)
    cut = qopt.check(original, "hailo").cut
    assert (cut.start_nodes, cut.end_nodes) == (starts, ends)
    report = qopt.rewrite(original, "hailo", start=starts, end=ends).report
    assert (report.ok, report.verification.status) == (True, "equal")
    assert report.after.macs == round((1 - cut.host_share) * report.before.macs)


def test_a_model_of_refused_nodes_has_no_part_for_the_chip():
    cut = qopt.check(model("(float[1,8] x) => (y) { y = Sin(x) }"), "hailo").cut
    assert (cut.end_nodes, cut.host_nodes) == ([], 1)


def test_a_target_with_a_cpu_fallback_needs_no_cut():
    assert qopt.check(yolo("detect")[0], "tidl").cut is None


def test_an_end_node_without_a_name_is_said_to_lack_one_and_gets_one():
    original = model("(float[1,8] x) => (y) { r = Relu(x) y = Sin(r) }")
    assert "no node name" in qopt.check(original, "hailo").cut.notes[0]
    result = qopt.rewrite(original, "hailo")
    cut = result.report.after.cut
    assert (cut.end_nodes, cut.notes) == ([result.model.graph.node[0].name], [])


def test_printed_end_nodes_can_be_pasted_into_a_shell(tmp_path):
    original = model("(float[1,8] x) => (y) { r = Relu(x) y = Sin(r) }")
    original.graph.node[0].name = name = "it's $(here); x"
    onnx.save(original, tmp_path / "m.onnx")
    done = CliRunner().invoke(main, ["check", str(tmp_path / "m.onnx"), "-t", "hailo"])
    (line,) = [line for line in done.stdout.splitlines() if "end nodes" in line]
    assert (done.exit_code, shlex.split(line)[2:]) == (1, [name])
