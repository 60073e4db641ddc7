"""`qopt bench` times the same layer on every runtime, and checks the results."""

import importlib
import json
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from qopt import QoptError
from qopt.bench import Report, Row, run, run_bench
from qopt.bench.layers import LAYERS, Case, Layer
from qopt.bench.runner import Runner
from qopt.cli.bench import bench

SMALL = [
    Layer("conv", 3, 20, 16, 7, 2),
    Layer("conv", 32, 8, 32, 3),
    Layer("depthwise", 32, 10, 32, 3, 2),
    Layer("matmul", 40, 9, 24),
    Layer("table", 8, 16, 8),
    Layer("conv", 8, 6, 8, 3, bits=16),
]
PACKAGES = {"onnxruntime": "onnxruntime", "litert": "ai_edge_litert", "openvino": "openvino"}


def load(peer):
    # Not importorskip: openvino must first be imported by the module that silences it.
    if not find_spec(PACKAGES[peer]):
        pytest.skip(f"{peer} is not installed")
    return importlib.import_module(f"qopt.bench.{peer}_peer")


def test_work_is_counted_as_the_direct_sum():
    assert LAYERS[0].work == 112 * 112 * 64 * 7 * 7 * 3
    assert LAYERS[10].work == 56 * 56 * 96 * 9
    assert LAYERS[12].work == 197 * 768 * 3072


@pytest.mark.parametrize("layer", SMALL, ids=lambda layer: layer.name)
@pytest.mark.parametrize("peer", PACKAGES)
def test_each_peer_computes_the_same_layer(peer, layer):
    case = Case(layer, largest_weight=63)  # too small for a pair of products to saturate
    runners = list(load(peer).runners(case, threads=1))
    assert bool(runners) == (layer.bits == 8 or peer == "litert")
    assert len(np.unique(case.expected)) > 50
    for runner in runners:
        runner.run()
        assert np.abs(runner.result().astype(int) - case.expected).max() <= 1


def test_openvino_is_imported_without_its_telemetry():
    load("openvino")
    script = (
        "import qopt.bench.openvino_peer, sys;"
        "print([n for n, m in sys.modules.items() if m and n.startswith('openvino_telemetry')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_row_for_each_layer_and_thread_count():
    report = run_bench(layers=SMALL, sweeps=1)
    assert [(row.name, row.bits, row.threads) for row in report.results] == [
        (layer.name, layer.bits, threads) for layer in SMALL for threads in (1, 2)
    ]


def test_a_wrong_result_stops_the_bench(monkeypatch):
    def lazy(case, threads):
        return Runner(lambda: None, lambda: np.zeros_like(case.expected))

    monkeypatch.setattr(run, "qopt_runner", lazy)
    with pytest.raises(QoptError, match="wrongly"):
        run_bench(layers=SMALL, sweeps=1)


def test_the_mean_is_over_each_rows_fastest_peer():
    rows = [
        Row("a", 8, 1, "GMAC/s", 8.0, {"p": 1.0, "q": 4.0}, {}),
        Row("b", 8, 1, "GMAC/s", 8.0, {"p": 1.0}, {}),
        Row("c", 16, 1, "GMAC/s", 8.0, {}, {}),
    ]
    report = Report("cpu", "portable", {}, rows)
    assert report.geometric_mean(8) == pytest.approx(4)
    assert report.geometric_mean(16) is None


def test_a_peer_counts_by_its_fastest_right_result(monkeypatch):
    def peer(*results):
        ways = [Runner(lambda: None, result) for result in results]
        return SimpleNamespace(VERSION="1", runners=lambda case, threads: ways)

    right = Case(SMALL[1]).expected
    peers = {"p": peer(lambda: ~right, lambda: right), "q": peer(lambda: ~right)}
    seconds = [1e-6, 0.5e-6, 4e-6, 2e-6]  # qopt's, and then those of the three ways
    monkeypatch.setattr(run, "_load_peers", lambda names: peers)
    monkeypatch.setattr(run.Race, "_burst", lambda race, index, _: race._calls[index]())
    monkeypatch.setattr(run.Race, "best", property(lambda _: seconds, lambda *_: None), False)
    (row,) = run_bench(layers=SMALL[1:2], threads=[1], sweeps=1).results
    assert row.ratio == pytest.approx(4)
    assert row.rate / row.fastest == pytest.approx(0.5)
    assert row.wrong["p"] == 0
    assert row.wrong["q"] > 0.9


def test_json_is_one_object_on_stdout():
    result = CliRunner().invoke(bench, ["--json", "--threads", "1", "--only", "480x14"])
    report = json.loads(result.stdout)
    (row,) = report["results"]
    assert report["version"] == 1
    assert (row["name"], row["bits"], row["threads"]) == ("depthwise 480x14x14, k5", 8, 1)
    assert min(row["rate"], row["peers"]["onnxruntime"]) > 0
    assert "480x14" in result.stderr


def test_the_table_has_a_line_for_each_row():
    result = CliRunner().invoke(bench, ["--only", "480x14"])
    assert result.stdout.count("depthwise 480x14x14, k5") == 2
    assert "geometric mean" in result.stdout


def test_a_missing_peer_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "qopt.bench.litert_peer", None)
    with pytest.raises(QoptError, match="`peers` extra"):
        run_bench(peers=True)


def test_an_unknown_layer_lists_the_known():
    with pytest.raises(QoptError, match="matmul 197x768x3072"):
        run_bench(only="lstm")
