"""Time each layer on each runtime in turn, and check what they computed."""

import importlib
import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from qopt import kernels
from qopt.bench.layers import LAYERS, Case, Layer
from qopt.bench.race import Race
from qopt.bench.runner import qopt_runner
from qopt.errors import QoptError

_SWEEPS = 20


@dataclass(frozen=True)
class Row:
    name: str
    bits: int
    threads: int
    unit: str
    rate: float
    peers: dict[str, float]  # each in its fastest way that is right, if it has one
    # For each peer, the share of its outputs more than one step from the exact result.
    wrong: dict[str, float]
    fastest: float | None = None  # of all the peers' ways, right or wrong

    @property
    def ratio(self) -> float | None:
        """qopt's speed over that of the fastest peer whose result is right."""
        right = [rate for name, rate in self.peers.items() if not self.wrong.get(name)]
        return self.rate / max(right) if right else None


@dataclass(frozen=True)
class Report:
    cpu: str
    backend: str
    peer_versions: dict[str, str]
    results: list[Row]

    def ratios(self, bits: int) -> list[float]:
        return [row.ratio for row in self.results if row.bits == bits and row.ratio]

    def geometric_mean(self, bits: int) -> float | None:
        return statistics.geometric_mean(ratios) if (ratios := self.ratios(bits)) else None

    def to_json(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self), "geometric_mean": self.geometric_mean(8)}


def run_bench(
    *,
    peers: bool = False,
    threads: Sequence[int] = (1, 2),
    only: str = "",
    layers: Sequence[Layer] = LAYERS,
    sweeps: int = _SWEEPS,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Time the layers whose name contains `only`, beside onnxruntime or all the `peers`."""
    chosen = [layer for layer in layers if only.lower() in layer.name]
    if not chosen:
        names = "; ".join(dict.fromkeys(layer.name for layer in layers))
        raise QoptError(f"no layer's name contains {only!r}", f"the layers are: {names}")
    backend = kernels.current_backend()
    modules = _load_peers(("onnxruntime", "litert", "openvino") if peers else ("onnxruntime",))
    contests = []
    for layer in chosen:
        progress(f"preparing {layer.name}, {layer.bits} bits")
        case = Case(layer)
        contests += [_Contest(case, count, modules) for count in threads]
    # Each sweep visits every layer, so that a spell of noise cannot cover all of one's runs.
    for sweep in range(1, sweeps + 1):
        progress(f"timing, sweep {sweep} of {sweeps}")
        for contest in contests:
            contest.race.run_round()
    rows = [contest.row() for contest in contests]
    versions = {name: module.VERSION for name, module in modules.items()}
    return Report(_cpu_name(), backend, versions, rows)


def _load_peers(names: Sequence[str]) -> dict[str, ModuleType]:
    try:
        return {name: importlib.import_module(f"qopt.bench.{name}_peer") for name in names}
    except ImportError as error:
        raise QoptError(
            f"cannot load a peer: {error}",
            "install qopt with its `peers` extra, or leave out --peers",
        ) from error


class _Contest:
    """One layer at one thread count. A runtime may enter more than one runner."""

    def __init__(self, case: Case, threads: int, modules: dict[str, ModuleType]) -> None:
        self._case, self._threads = case, threads
        self._entrants = [("qopt", qopt_runner(case, threads))]
        for name, module in modules.items():
            self._entrants += [(name, runner) for runner in module.runners(case, threads)]
        self.race = Race([runner.run for _, runner in self._entrants], threads)

    def row(self) -> Row:
        layer, expected = self._case.layer, self._case.expected
        (_, own), *others = self._entrants
        if not np.array_equal(own.result(), expected):
            raise QoptError(
                f"the {kernels.current_backend()} kernels computed {layer.name} wrongly",
                "this is a bug in qopt; QOPT_BACKEND=numba avoids the C kernels",
            )
        rate, *rates = (layer.work / taken / 1e9 for taken in self.race.best)
        peers: dict[str, float] = {}
        wrong: dict[str, float] = {}
        for (name, runner), found in zip(others, rates, strict=True):
            share = float(np.mean(np.abs(runner.result().astype(np.int32) - expected) > 1))
            if name not in peers or (not share, found) > (not wrong[name], peers[name]):
                peers[name], wrong[name] = found, share
        unit = "Gelem/s" if layer.kind == "table" else "GMAC/s"
        fastest = max(rates, default=None)
        return Row(layer.name, layer.bits, self._threads, unit, rate, peers, wrong, fastest)


def _cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # a virtual machine's name alone often says little
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name
