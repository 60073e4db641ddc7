"""What to do about a finding: in words, and as a change of a command's options."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from qopt.data.preprocessing import Preprocessing
from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.quant.widths import INT8, INT16

Options = Mapping[str, Any]  # as the Python call takes them
# The host may be left this share of the multiply-accumulates, for the sake of accuracy.
_MOST_HOST_SHARE = 0.02


@dataclass(frozen=True)
class Fix:
    text: str
    command: str | None = None  # "quantize" or "rewrite"; None if only the user can make it
    options: Options = field(default_factory=dict)  # those that it changes

    @property
    def widened(self) -> list[str]:
        return list(self.options.get("precision", ()))

    def shell_line(
        self, model: str | None, target: list[str], feeding: list[str], earlier: Options
    ) -> str | None:
        if self.command is None:
            return None
        words = ["qopt", self.command, model or "IN", "OUT", *target]
        if self.command == "quantize":
            kept = {key: value for key, value in earlier.items() if key not in self.options}
            if self.widened:
                named = earlier.get("precision", {}).items()
                kept = {"precision": {k: v for k, v in named if k not in self.widened}} | kept
            words += ["--data", "DATA", *feeding, *flags(kept)]
        return shlex.join([*words, *flags(self.options)])


def flags(options: Options) -> list[str]:
    """The options as the command line spells them."""
    words = []
    for key, value in options.items():
        if isinstance(value, Mapping):
            value = [f"{name}={kind}" if name else kind for name, kind in value.items()]
        for one in value if isinstance(value, list) else [value]:
            words += ["--" + key.replace("_", "-"), one if isinstance(one, str) else f"{one:g}"]
    return words


def earlier_options(quantized: Graph) -> Options:
    """What the user asked of `quantize` for more accuracy, which a fix must not take away."""
    if (made := quantized.info.quantization) is None:
        return {}
    options = {
        "effort": "best" if made.effort == "best" else None,
        "precision": {name: kind for name, kind in made.precision.items() if name or kind != INT8},
        "max_16bit": made.max_16bit,
        "min_sqnr": made.min_sqnr,
    }
    return {key: value for key, value in options.items() if value is not None}


def widen_more(text: str, quantized: Graph) -> Fix:
    made = quantized.info.quantization
    before = (made.max_16bit if made else None) or 0
    return requantize(text, effort="best", max_16bit=min(before + 0.25, 1))


def feeding_options(steps: Mapping[str, Preprocessing]) -> list[str]:
    """Without them a fix would calibrate on other values than were analyzed."""
    words, plain = [], Preprocessing()
    for name, step in steps.items():
        which = f"{name}=" * (len(steps) > 1)
        for option, own, usual in (
            ("--mean", step.mean, plain.mean),
            ("--std", step.std, plain.std),
        ):
            if own != usual:
                words += [option, which + ",".join(f"{number:.9g}" for number in own)]
        if step.fit != plain.fit:
            words += ["--resize", f"{which}{step.fit}"]
    return words + ["--swap-rb"] * any(step.swap_rb for step in steps.values())


def widen(text: str, *names: str) -> Fix:
    return requantize(text, precision=dict.fromkeys(names, INT16))


def requantize(text: str, **options: Any) -> Fix:
    return Fix(text, "quantize", options)


def enable(text: str, rule: str) -> Fix:
    return Fix(text, "rewrite", {"enable": [rule]})


def host_tail(graph: Graph, nodes: Collection[Node]) -> set[Node] | None:
    """These nodes and all that follows them, if that is little enough for a CPU."""
    tail, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in tail:
            tail.add(node)
            pending += graph.consumers(node)
    work = sum(map(macs, graph))
    return tail if work and sum(map(macs, tail)) <= _MOST_HOST_SHARE * work else None


def ends_before(graph: Graph, tail: Collection[Node]) -> list[str]:
    """The names for --end that leave exactly `tail` to the host."""
    data: set[Value] = {value for value in graph.inputs if value.name not in graph.defaults}
    read: list[Value] = []
    for node in graph.ordered():
        if node in tail:
            read += node.reads
        # What is computed from shapes alone is folded before the cut.
        elif node.kind not in ("Shape", "Size") and not data.isdisjoint(node.reads):
            data.update(node.results)
    ends = (value for value in (*read, *graph.outputs) if value in data and value.producer)
    return [value.name for value in dict.fromkeys(ends)]
