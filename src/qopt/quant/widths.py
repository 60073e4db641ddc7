"""Settle each site's width from what the user asks for and what the chip can do."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from networkx.utils import UnionFind

from qopt.errors import QoptError, some_names, unknown_name
from qopt.graph.core import Value
from qopt.graph.cost import macs
from qopt.quant.calibration import Statistics
from qopt.quant.reports import CurvePoint, Widening
from qopt.quant.sites import Site, Sites, Unit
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
    def __init__(self, sites: Sites) -> None:
        self.sites, scheme = sites, sites.scheme
        joined, narrow = UnionFind(sites.all), set[Site]()
        for unit in sites.units:
            if not lists(scheme.changes_width, unit.kind) and unit.kind not in scheme.never_wide:
                joined.union(*sites.ends(unit))
            if unit.kind in scheme.never_wide:
                narrow.update(sites.of[v] for v in unit.inputs if v in sites.of)
        blocks: dict[Site, list[Site]] = {}
        for site in sites.all:
            blocks.setdefault(joined[site], []).append(site)
        # The sites of a block have one width, since the layers between them cannot change it.
        self.block_of = {site: block for block in blocks.values() for site in block}
        self.narrow = {site for pinned in narrow for site in self.block_of[pinned]}
        self._macs = {unit: sum(map(macs, unit.nodes)) for unit in sites.units}
        self._all_macs = sum(self._macs.values()) or 1

    def keep_saturating_softmaxes_narrow(self, statistics: Statistics) -> None:
        """Keep in 8 bits each Softmax whose results the chip would cut off in 16."""
        limit = self.sites.scheme.softmax_16bit_length
        for value, length in softmax_lengths(self.sites.graph).items() if limit else ():
            if value in self.sites.of and statistics[value].high.max() * length > limit:
                self.narrow.update(self.block_of[self.sites.of[value]])

    def widened(self, wanted: Collection[Site]) -> set[Site]:
        return {other for site in wanted for other in self.block_of[site]} - self.narrow

    def asked(self, precision: dict[str, str]) -> dict[Site, str]:
        """The sites for which the user names a precision. Later names override earlier ones."""
        if FLOAT16 in precision.values() and not self.sites.scheme.float16:
            raise QoptError("this target computes nothing in float16", "use int16")
        chosen = (
            dict.fromkeys(self.sites.all, precision[EVERY_TENSOR])
            if EVERY_TENSOR in precision
            else {}
        )
        for name, kind in precision.items():
            if name != EVERY_TENSOR:
                chosen.update(dict.fromkeys(self._named(name), kind))
        return chosen

    def bits(self, asked: Mapping[Site, str]) -> dict[Site, int]:
        wide = self.widened([site for site, kind in asked.items() if kind == INT16])
        kept = (site for site in self.sites.all if asked.get(site) != FLOAT16)
        return {site: self.sites.scheme.wide_bits if site in wide else 8 for site in kept}

    def shares(self, units: Iterable[Unit], tensors: Collection[Value]) -> tuple[float, float]:
        """Of the multiply-accumulates on the chip, and of the quantized tensors."""
        work = sum(self._macs[unit] for unit in units) / self._all_macs
        return work, len(tensors) / len(self.sites.of)

    def held_wide(self, units: Iterable[Unit], sites: Iterable[Site]) -> dict[Value, None]:
        """The tensors of wide sites, and those that are converted for wide units."""
        own = (value for site in sites for value in site.tensors)
        return dict.fromkeys([*own, *(v for unit in units for v in self.sites.converted(unit))])

    def describe(self, asked: Mapping[Site, str], curve: list[CurvePoint]) -> Widening:
        """A layer counts as wide if any tensor on it is."""
        sites, bits = self.sites, self.bits(asked)
        wide = [site for site in bits if bits[site] > 8]
        widths = {unit: {bits.get(site, 0) for site in sites.ends(unit)} for unit in sites.units}
        units = [unit for unit, own in widths.items() if max(own, default=0) > 8]
        held = [value for value in self.held_wide(units, wide) if sites.of[value] in bits]
        mac_share, tensor_share = self.shares(units, held)
        chosen = [site for site, kind in asked.items() if kind == INT16 and bits[site] > 8]
        named = {site.sources[0] for site in chosen}
        return Widening(
            tensors=[site.name for site in chosen],
            neighbours=[value.name for value in held if value not in named and tensor_share < 1],
            mac_share=mac_share,
            tensor_share=tensor_share,
            changes=sum(len(own) > 1 for own in widths.values()),
            curve=curve,
        )

    def notes(self, asked: Mapping[Site, str]) -> Iterator[str]:
        """Of what was asked for in vain."""
        bits = self.bits(asked)
        if narrow := [s.name for s, kind in asked.items() if kind == INT16 and bits[s] == 8]:
            yield f"the chip has no 16-bit form of what reads {some_names(narrow)}: 8 bits there"
        if wide := [s.name for s, kind in asked.items() if kind == INT8 and bits[s] > 8]:
            yield f"the chip cannot change width at {some_names(wide)}: 16 bits there"

    def _named(self, name: str) -> list[Site]:
        sites = self.sites
        values = {n.name: n.results[0] for n in sites.nodes if n.name} | sites.graph.values()
        if name not in values or values[name].const is not None:
            hint = (
                "(rewriting may have merged it; `qopt rewrite` shows the model that is quantized)"
            )
            raise unknown_name(
                "tensor", name, (n for n, v in values.items() if v.const is None), hint
            )
        value = values[name]
        unit = sites.unit_of.get(value.producer) if value.producer else None
        tensors = self._branch(value) if value.is_input else [value]
        tensors = unit.results if unit and value not in sites.of else tensors
        found = [sites.of[tensor] for tensor in tensors if tensor in sites.of]
        if not found:
            raise QoptError(
                f"{name!r} is not quantized", "it is an index, a mask or off the NPU; leave it out"
            )
        return found

    def _branch(self, start: Value) -> list[Value]:
        """What this input alone feeds."""
        found = {start: None}
        for node in self.sites.nodes:
            reads = [value for value in node.reads if value.const is None]
            if reads and all(value in found for value in reads):
                found.update(dict.fromkeys(node.results))
        return list(found)
