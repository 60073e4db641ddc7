"""What to do about a finding: in words, and as a change of a command's options."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from qopt.data.preprocessing import Preprocessing
from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.graph.info import QuantizationRecord
from qopt.options import HeadOptions, QuantizeOptions
from qopt.qgraph.graph import QuantizedGraph
from qopt.quant.goals import DEFAULT_KEEP
from qopt.quant.widths import EVERY_TENSOR, INT8, INT16

Options = Mapping[str, Any]  # as the Python call takes them
# The host may be left this share of the multiply-accumulates, for the sake of accuracy.
_MOST_HOST_SHARE = 0.02
_STRICT = EVERY_TENSOR, INT8
_OTHER_GOALS = ("max_16bit", "min_sqnr")


@dataclass(frozen=True)
class Fix:
    text: str
    command: str | None = None  # "quantize" or "rewrite"; None if only the user can make it
    options: Options = field(default_factory=dict)  # those that it changes

    @property
    def widened(self) -> list[str]:
        return list(self.options.get("precision", ()))

    @property
    def searches(self) -> bool:
        return "keep" in self.options

    def quantizing(self, earlier: Options) -> Options:
        """All the options of `quantize` with which this fix is made."""
        own = self.options if self.command == "quantize" else {}
        precision = {**earlier.get("precision", {}), **own.get("precision", {})}
        if self.searches:
            earlier = {key: v for key, v in earlier.items() if key not in _OTHER_GOALS}
            precision = {n: kind for n, kind in precision.items() if (n, kind) != _STRICT}
        merged = {**earlier, **own, "precision": precision}
        return {key: value for key, value in merged.items() if value != {}}

    def key(self, earlier: Options) -> object:
        """The same for fixes that make the same model."""
        rewriting = self.options if self.command == "rewrite" else {}
        defaults = {"effort": QuantizeOptions().effort, "keep": DEFAULT_KEEP}
        return rewriting, {**defaults, **self.quantizing(earlier)}

    def shell_lines(
        self, model: str | None, target: list[str], feeding: list[str], earlier: Options
    ) -> list[str]:
        """A fix that rewrites the model is followed by quantizing the result."""
        if self.command is None:
            return []
        calibrating = ["--data", "DATA", *feeding, *flags(self.quantizing(earlier))]
        first = ["qopt", self.command, model or "IN", "OUT", *target]
        if self.command == "quantize":
            return [shlex.join([*first, *calibrating])]
        then = ["qopt", "quantize", "OUT", "QDQ", *calibrating]
        return [shlex.join([*first, *flags(self.options)]), shlex.join(then)]


def flags(options: Options) -> list[str]:
    """The options as the command line spells them."""
    words = []
    for key, value in options.items():
        if isinstance(value, Mapping):
            value = [f"{name}={kind}" if name else kind for name, kind in value.items()]
        for one in value if isinstance(value, list) else [value]:
            words += ["--" + key.replace("_", "-"), one if isinstance(one, str) else f"{one:g}"]
    return words


def earlier_options(quantized: QuantizedGraph) -> Options:
    """What the user asked of `quantize` for more accuracy, which a fix must not take away.

    Unless a search chose 16-bit layers, they bar one, so that a fix costs what it says.
    """
    made = quantized.graph.info.quantization or QuantizationRecord("")
    has_16_bits = any(params.bits > 8 for params in quantized.params.values())
    options = {
        "effort": "best" if made.effort == "best" else None,
        "max_16bit": made.max_16bit,
        "min_sqnr": made.min_sqnr,
        "keep": made.keep if has_16_bits else None,
    }
    searched = any(options[key] is not None for key in _OTHER_GOALS) or (
        has_16_bits and EVERY_TENSOR not in made.precision
    )
    named = {name: kind for name, kind in made.precision.items() if (name, kind) != _STRICT}
    given = {key: value for key, value in options.items() if value is not None}
    return given | {"precision": named if searched else dict([_STRICT]) | named}


def with_default_effort() -> Fix:
    return requantize(
        "Quantize with qopt's default effort, which equalizes channels and chooses ranges by "
        "least error.",
        effort=QuantizeOptions().effort,
    )


def search(keep: float) -> Fix:
    return requantize("Let qopt choose the 16-bit layers that keep the score.", keep=keep)


def head_options(task: HeadOptions) -> list[str]:
    """Without them a fix's search would judge another task than was analyzed."""
    sides = (",".join(f"{w:g}x{h:g}" for w, h in level) for level in task.anchors or ())
    return flags({"task": [task.task] if task.task else [], "anchors": list(sides)})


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
