"""Settle each group's width from what the user asks for and what the chip can do."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from networkx.utils import UnionFind

from qopt.errors import QoptError, some_names, unknown_name
from qopt.graph.core import Value
from qopt.graph.cost import macs
from qopt.qgraph.layers import FusedLayer
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.reports import CurvePoint, Widening
from qopt.quant.statistics import Statistics
from qopt.targets.scheme import lists, softmax_lengths

Precision = str | Mapping[str, str]
INT8, INT16, FLOAT16 = "int8", "int16", "fp16"
EVERY_TENSOR = ""
_SPELLINGS = {
    INT8: INT8,
    "8": INT8,
    INT16: INT16,
    "16": INT16,
    FLOAT16: FLOAT16,
    "float16": FLOAT16,
}


def parse(precision: Precision) -> dict[str, str]:
    given = precision if isinstance(precision, Mapping) else {EVERY_TENSOR: precision}
    for text in given.values():
        if str(text).strip().lower() not in _SPELLINGS:
            raise unknown_name("precision", str(text), (INT8, INT16, FLOAT16))
    return {name: _SPELLINGS[str(text).strip().lower()] for name, text in given.items()}


class Widths:
    def __init__(self, placement: Placement) -> None:
        self.placement, scheme = placement, placement.scheme
        joined, narrow = UnionFind(placement.groups), set[ScaleGroup]()
        for fused in placement.layers:
            if not lists(scheme.changes_width, fused.kind) and fused.kind not in scheme.never_wide:
                joined.union(*placement.ends(fused))
            if fused.kind in scheme.never_wide:
                narrow.update(
                    placement.group_of[v] for v in fused.inputs if v in placement.group_of
                )
        blocks: dict[ScaleGroup, list[ScaleGroup]] = {}
        for group in placement.groups:
            blocks.setdefault(joined[group], []).append(group)
        # The groups of a block have one width, since the layers between them cannot change it.
        self.block_of = {group: block for block in blocks.values() for group in block}
        self.narrow = {group for pinned in narrow for group in self.block_of[pinned]}
        self._macs = {fused: sum(map(macs, fused.nodes)) for fused in placement.layers}
        self._all_macs = sum(self._macs.values()) or 1

    def keep_saturating_softmaxes_narrow(self, statistics: Statistics) -> None:
        """Keep in 8 bits each Softmax whose results the chip would cut off in 16."""
        limit = self.placement.scheme.softmax_16bit_length
        for value, length in softmax_lengths(self.placement.graph).items() if limit else ():
            if value in self.placement.group_of and statistics[value].high.max() * length > limit:
                self.narrow.update(self.block_of[self.placement.group_of[value]])

    def widened(self, wanted: Collection[ScaleGroup]) -> set[ScaleGroup]:
        return {other for group in wanted for other in self.block_of[group]} - self.narrow

    def asked(self, precision: dict[str, str]) -> dict[ScaleGroup, str]:
        """The groups for which the user names a precision. Later names override earlier ones."""
        if FLOAT16 in precision.values() and not self.placement.scheme.float16:
            raise QoptError("this target computes nothing in float16", "use int16")
        chosen = (
            dict.fromkeys(self.placement.groups, precision[EVERY_TENSOR])
            if EVERY_TENSOR in precision
            else {}
        )
        for name, kind in precision.items():
            if name != EVERY_TENSOR:
                chosen.update(dict.fromkeys(self._named(name), kind))
        return chosen

    def bits(self, asked: Mapping[ScaleGroup, str]) -> dict[ScaleGroup, int]:
        wide = self.widened([group for group, kind in asked.items() if kind == INT16])
        kept = (group for group in self.placement.groups if asked.get(group) != FLOAT16)
        return {group: self.placement.scheme.wide_bits if group in wide else 8 for group in kept}

    def shares(
        self, layers: Iterable[FusedLayer], tensors: Collection[Value]
    ) -> tuple[float, float]:
        """Of the multiply-accumulates on the chip, and of the quantized tensors."""
        work = sum(self._macs[fused] for fused in layers) / self._all_macs
        return work, len(tensors) / len(self.placement.group_of)

    def held_wide(
        self, layers: Iterable[FusedLayer], placement: Iterable[ScaleGroup]
    ) -> dict[Value, None]:
        """The tensors of wide groups, and those that are converted for wide layers."""
        own = (value for group in placement for value in group.tensors)
        return dict.fromkeys(
            [*own, *(v for fused in layers for v in self.placement.converted(fused))]
        )

    def describe(self, asked: Mapping[ScaleGroup, str], curve: list[CurvePoint]) -> Widening:
        """A layer counts as wide if any tensor on it is."""
        placement, bits = self.placement, self.bits(asked)
        wide = [group for group in bits if bits[group] > 8]
        widths = {
            fused: {bits.get(group, 0) for group in placement.ends(fused)}
            for fused in placement.layers
        }
        layers = [fused for fused, own in widths.items() if max(own, default=0) > 8]
        held = [
            value for value in self.held_wide(layers, wide) if placement.group_of[value] in bits
        ]
        mac_share, tensor_share = self.shares(layers, held)
        chosen = [group for group, kind in asked.items() if kind == INT16 and bits[group] > 8]
        named = {group.sources[0] for group in chosen}
        return Widening(
            tensors=[group.name for group in chosen],
            neighbours=[value.name for value in held if value not in named and tensor_share < 1],
            mac_share=mac_share,
            tensor_share=tensor_share,
            changes=sum(len(own) > 1 for own in widths.values()),
            curve=curve,
        )

    def notes(self, asked: Mapping[ScaleGroup, str]) -> Iterator[str]:
        """Of what was asked for in vain."""
        bits = self.bits(asked)
        if narrow := [s.name for s, kind in asked.items() if kind == INT16 and bits[s] == 8]:
            yield f"the chip reads {some_names(narrow)} only in 8 bits, so 16 bits were not used"
        if wide := [s.name for s, kind in asked.items() if kind == INT8 and bits[s] > 8]:
            yield f"the chip cannot go to 8 bits at {some_names(wide)}, so 16 bits were used"

    def _named(self, name: str) -> list[ScaleGroup]:
        placement = self.placement
        values = {
            n.name: n.results[0] for n in placement.nodes if n.name
        } | placement.graph.values()
        if name not in values or values[name].const is not None:
            hint = (
                "(rewriting may have merged it; `qopt rewrite` shows the model that is quantized)"
            )
            raise unknown_name(
                "tensor", name, (n for n, v in values.items() if v.const is None), hint
            )
        value = values[name]
        fused = placement.layer_of.get(value.producer) if value.producer else None
        tensors = self._branch(value) if value.is_input else [value]
        tensors = fused.results if fused and value not in placement.group_of else tensors
        found = [placement.group_of[tensor] for tensor in tensors if tensor in placement.group_of]
        if not found:
            raise QoptError(
                f"{name!r} is not quantized", "it is an index, a mask or off the NPU; leave it out"
            )
        return found

    def _branch(self, start: Value) -> list[Value]:
        """What this input alone feeds."""
        found = {start: None}
        for node in self.placement.nodes:
            reads = [value for value in node.reads if value.const is None]
            if reads and all(value in found for value in reads):
                found.update(dict.fromkeys(node.results))
        return list(found)
