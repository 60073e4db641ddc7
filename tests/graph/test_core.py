"""The graph's topology, its types, and what it loads."""

import subprocess
import sys

import networkx as nx
import numpy as np
import onnx
import pytest
from oracle import model
from random_networks import random_network

from qopt.graph.core import PLAIN_TYPES, dtype_code
from qopt.graph.load import load
from qopt.graph.mapping import map_file, release
from qopt.graph.protos import dtype_name, numpy_dtype, to_array, to_tensor
from qopt.graph.source import Source
from qopt.rewriter.engine import Engine
from qopt.rewriter.selection import available_rules, select
from qopt.targets.target import load_target


def assert_topology_is_that_of_the_nodes(graph):
    expected = nx.DiGraph()
    for node in graph:
        expected.add_edges_from((value, node) for value in node.reads)
        expected.add_edges_from((node, value) for value in node.results)
    assert nx.utils.graphs_equal(graph.topology, expected)
    assert set(graph.topology.in_edges) == set(expected.edges)
    places = {node: place for place, node in enumerate(graph.ordered())}
    assert all(places[feeder] < places[n] for n in graph for feeder in graph.producers(n))


@pytest.mark.parametrize("seed", range(3))
def test_networkx_sees_every_change_and_its_undoing(seed):
    graph, target = load(Source(random_network(seed)[0])), load_target("tidl")
    edges = set(graph.topology.edges)
    Engine(graph, target, select(target, available_rules(target, []), (), ()), rewinds=True).run()
    assert set(graph.topology.edges) != edges
    assert_topology_is_that_of_the_nodes(graph)
    graph.undo(0)
    assert set(graph.topology.edges) == edges
    assert_topology_is_that_of_the_nodes(graph)


@pytest.mark.parametrize("code", onnx.helper.get_all_tensor_dtypes())
def test_types_are_those_of_onnx(code):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    assert (numpy_dtype(code), dtype_code(dtype)) == (dtype, code)
    assert dtype_name(code) == dtype.name.replace("object", "string")


@pytest.mark.parametrize("code", PLAIN_TYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_tensors_are_read_and_written_as_onnx_does(code, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(PLAIN_TYPES[code])
    assert to_tensor(array) == onnx.numpy_helper.from_array(array)
    for tensor in (to_tensor(array), onnx.helper.make_tensor("", code, shape, array)):
        np.testing.assert_array_equal(to_array(tensor), array, strict=True)


def test_released_weights_are_read_again_from_their_file(tmp_path):
    numbers = np.arange(1 << 18, dtype=np.int32)
    numbers.tofile(tmp_path / "weights.bin")
    mapped = map_file(tmp_path / "weights.bin").view(np.int32)
    for part in (mapped, mapped[1001:], mapped[::-3], numbers):
        release(part)
    np.testing.assert_array_equal(mapped, np.arange(1 << 18))
    np.testing.assert_array_equal(numbers, np.arange(1 << 18))


@pytest.mark.parametrize(("narrow", "loads"), [("float16", False), ("bfloat16", True)])
def test_command_loads_ml_dtypes_only_for_a_type_that_needs_it(tmp_path, narrow, loads):
    given = model(f"""(float[1,8] x) => (float[1,4] y) <float[8,4] w, {narrow}[4] b> {{
        c = Cast<to=1>(b) m = MatMul(x, w) y = Add(m, c) }}""")
    onnx.save(given, tmp_path / "in.onnx")
    program = """import atexit, sys, qopt.cli
atexit.register(lambda: print("ml_dtypes" in sys.modules))
qopt.cli.main(["rewrite", "in.onnx", "out.onnx", "--target", "tidl"])"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (tmp_path / "out.onnx").is_file()
    assert done.stdout.split()[-1] == str(loads)
