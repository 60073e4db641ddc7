"""What to do about a finding: in words, and as a command for a shell."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from qopt.data.preprocessing import Preprocessing
from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.quant.widths import INT8

Option = tuple[str, str]
# The host may be left this share of the multiply-accumulates, for the sake of accuracy.
_MOST_HOST_SHARE = 0.02


@dataclass(frozen=True)
class Cure:
    text: str
    command: str | None = None  # of qopt's
    options: list[str] = field(default_factory=list)
    widened: tuple[str, ...] = ()

    def shell_line(
        self, model: str | None, target: list[str], feeding: list[str], earlier: list[Option]
    ) -> str | None:
        if self.command is None:
            return None
        words = ["qopt", self.command, model or "IN", "OUT", *target]
        if self.command == "quantize":
            own = set(map(_setting, zip(self.options[::2], self.options[1::2], strict=True)))
            kept = (word for option in earlier if _setting(option) not in own for word in option)
            words += ["--data", "DATA", *feeding, *kept]
        return shlex.join([*words, *self.options])


def _setting(option: Option) -> tuple[str, str]:
    """What an option sets: --precision sets one thing for each name."""
    return option[0], option[1].rpartition("=")[0]


def earlier_options(quantized: Graph) -> list[Option]:
    """What the user asked of `quantize` for more accuracy, which a cure must not take away."""
    made = quantized.info.quantization
    if made is None:
        return []
    options = [("--effort", "best")] * (made.effort == "best")
    for name, kind in made.precision.items():
        if name or kind != INT8:
            options.append(("--precision", f"{name}={kind}" if name else kind))
    goals = ("--max-16bit", made.max_16bit), ("--min-sqnr", made.min_sqnr)
    return options + [(option, f"{goal:g}") for option, goal in goals if goal is not None]


def widen_more(text: str, quantized: Graph) -> Cure:
    made = quantized.info.quantization
    before = (made.max_16bit if made else None) or 0
    return requantize(text, "--effort", "best", "--max-16bit", f"{min(before + 0.25, 1):g}")


def feeding_options(steps: Mapping[str, Preprocessing]) -> list[str]:
    """Without them a cure would calibrate on other values than were analyzed."""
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


def widen(text: str, *names: str) -> Cure:
    options = [word for name in names for word in ("--precision", f"{name}=int16")]
    return Cure(text, "quantize", options, names)


def requantize(text: str, *options: str) -> Cure:
    return Cure(text, "quantize", list(options))


def enable(text: str, rule: str) -> Cure:
    return Cure(text, "rewrite", ["--enable", rule])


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
