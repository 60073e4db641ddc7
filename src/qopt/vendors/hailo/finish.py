"""Write the lines that need Hailo's layer names into an exported folder's scripts.

The parser's numbering is not known, so every name is looked up in the network that it wrote.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.vendors.common.folder import add_files, as_json, blaming
from qopt.vendors.hailo import shortcuts
from qopt.vendors.hailo.levels import LEVELS
from qopt.vendors.hailo.network import Layer, bare_name, read_layers
from qopt.vendors.hailo.nms import BOXES, CLASSES, COMBINED
from qopt.vendors.reports import FinishReport

NMS, INPUTS = "nms.json", "inputs.json"
BEGIN = "# From here, `qopt finish` writes the lines that need Hailo's layer names."
END = "# Up to here."
_INPUT, _OUTPUT = "input_layer", "output_layer"
_NEVER_WIDE = ("matmul", "softmax", "ew_mult", _INPUT, _OUTPUT)
_THIS_MODEL = "give the .har that `hailo parser` wrote from the model.onnx in that folder"


def script_name(level: int) -> str:
    return f"level{level}.alls"


@dataclass(frozen=True)
class Input:
    name: str
    file: str
    shape: list[int]  # as Hailo lays it out, without the batch
    mean: list[float]  # empty where the script does not normalize
    std: list[float]
    swap_rb: bool
    wide: bool


@dataclass(frozen=True)
class Plan:
    """All by the names of ONNX nodes."""

    inputs: list[Input]
    wide: list[str]
    wide_ends: list[str]
    weighted: list[str]  # each of these becomes a layer
    attention: list[str]
    heads: list[list[str]]  # for each stride, the last Convs that Hailo's decoder reads
    # The defaults are for the folders of release 118dd65, which has one decoder.
    meta_arch: str = "yolov8"
    keys: tuple[str, ...] = (BOXES, CLASSES)  # of those Convs, in the NMS file
    sigmoids: list[str] | None = None  # the Convs that still need one; None for the classes'

    @property
    def names_heads(self) -> bool:
        """The Model Zoo never names a layer that holds both classes and box bins."""
        return bool(self.heads) and self.keys != (COMBINED,)

    @property
    def named_sigmoids(self) -> list[str]:
        if self.meta_arch == "yolov5":  # one line, without a name, serves all its outputs
            return []
        return [nodes[-1] for nodes in self.heads] if self.sigmoids is None else self.sigmoids

    def pending(self) -> list[str]:
        """What a script lacks until it has the names."""
        missing = {
            "which layer each input is": len(self.inputs) > 1,
            "the 16-bit layers": self.wide or self.wide_ends,
            "the shortcut behind each attention's MatMul": self.attention,
            f"the names of the heads' layers in {NMS}": self.names_heads,
            "the sigmoid on the classes' layers": self.named_sigmoids,
        }
        return [what for what, is_missing in missing.items() if is_missing]


def normalization_lines(entry: Input, number: int, layer: str | None) -> list[str]:
    """Each command adds its layer right behind the input, so the later one acts first."""
    lines = []
    if entry.mean:
        where = f", {layer}" if layer else ""
        mean, std = (", ".join(map(_decimal, part)) for part in (entry.mean, entry.std))
        lines.append(f"input_norm{number} = normalization([{mean}], [{std}]{where})")
    if entry.swap_rb:
        where = f"{layer}, " if layer else ""
        lines.append(f"input_swap{number} = input_conversion({where}bgr_to_rgb)")
    return lines


def _decimal(number: float) -> str:
    whole, _, fraction = f"{number:.12f}".partition(".")
    return f"{whole}.{fraction.rstrip('0') or 0}"


class _Network:
    def __init__(self, file: Path) -> None:
        self.file, self.layers = str(file), read_layers(file)
        self._by_node: dict[str, list[Layer]] = {}
        for layer in self.layers.values():
            for node in set(layer.original_names) if layer.type not in (_INPUT, _OUTPUT) else ():
                self._by_node.setdefault(node, []).append(layer)

    def made_from(self, node: str) -> list[Layer]:
        return self._by_node.get(node, [])

    def bare(self, layer: Layer) -> str:
        return bare_name(layer.name, self.file)

    def only(self, found: list[Layer], what: str) -> Layer:
        if len(found) != 1:
            raise QoptError(f"{self.file} has {len(found)} layers for {what}, not one", _THIS_MODEL)
        return found[0]

    def name_of(self, node: str) -> str:
        return self.bare(self.only(self.made_from(node), repr(node)))

    def input(self, entry: Input, alone: bool) -> Layer:
        layers = [layer for layer in self.layers.values() if layer.type == _INPUT]
        named = [layer for layer in layers if entry.name in layer.original_names]
        shaped = [layer for layer in layers if alone or layer.shape == entry.shape]
        return self.only(named or shaped, f"the input {entry.name!r}")

    def outputs_of(self, node: str) -> list[Layer]:
        sources = {layer.name for layer in self.made_from(node)}
        return [la for la in self.layers.values() if la.type == _OUTPUT and sources & {*la.inputs}]


def finish(folder: Path, stored: object, file: Path) -> FinishReport:
    plan = msgspec.convert(stored, Plan)
    network, notes, warnings = _Network(file), list[str](), list[str]()
    parsed = [node for node in plan.weighted if network.made_from(node)]
    if plan.weighted and 2 * len(parsed) <= len(plan.weighted):
        raise QoptError(f"{file} lacks most of the layers of the model in {folder}", _THIS_MODEL)
    inputs = [network.input(entry, len(plan.inputs) == 1) for entry in plan.inputs]
    lines, files = list[str](), dict[str, str]()
    for number, (entry, layer) in enumerate(zip(plan.inputs, inputs, strict=True), 1):
        if layer.shape and layer.shape != entry.shape:
            warnings.append(
                f"{entry.file} holds {entry.shape} for each input, and {layer.name!r} takes "
                f"{layer.shape}: bring the data to that shape"
            )
        if len(inputs) > 1:
            lines += normalization_lines(entry, number, network.bare(layer))
    if len(inputs) > 1:
        by_layer = {
            layer.name: entry.file for entry, layer in zip(plan.inputs, inputs, strict=True)
        }
        files[INPUTS] = as_json({"version": 1, "files": by_layer})
    for name in map(network.name_of, plan.named_sigmoids):
        lines.append(f"change_output_activation({name}, sigmoid)")
    if plan.names_heads:
        heads = [list(map(network.name_of, nodes)) for nodes in plan.heads]
        files[NMS] = _named_heads(folder / NMS, plan.keys, heads)
        notes.append(f"named the heads of {len(heads)} strides")
    if wide := _wide_layers(plan, network, inputs, warnings):
        lines.append(f"quantization_param([{', '.join(wide)}], precision_mode=a16_w16)")
        notes.append(f"{len(wide):,} layers are in 16 bits")
    if plan.attention:
        nodes = {name: {name} for name in plan.attention}
        found, missing = shortcuts.find_shortcuts(nodes, network.layers, network.file)
        lines += [*found, shortcuts.NO_RESHAPES] if found else []
        notes += [f"{len(found):,} of {len(nodes):,} attentions have a shortcut"]
        warnings += [f"no matmul layer comes from {name!r} and feeds a softmax" for name in missing]
    scripts = [folder / script_name(level.number) for level in LEVELS]
    files |= {path.name: _with_lines(path, lines) for path in scripts if path.exists()}
    add_files(folder, {name: [text.encode()] for name, text in files.items()})
    written = [str(folder / name) for name in files]
    return FinishReport(ok=not warnings, files=written, notes=notes, warnings=warnings)


def _wide_layers(
    plan: Plan, network: _Network, inputs: list[Layer], warnings: list[str]
) -> list[str]:
    names: list[str] = []
    for number, (entry, layer) in enumerate(zip(plan.inputs, inputs, strict=True), 1):
        if entry.wide:
            names += [network.bare(layer)] + [f"input_norm{number}"] * bool(entry.mean)
    weighted = set(plan.weighted)
    for node in dict.fromkeys(plan.wide + plan.wide_ends):
        layers = network.made_from(node)
        names += [network.bare(layer) for layer in layers if layer.type not in _NEVER_WIDE]
        if not layers and node in weighted:
            warnings.append(f"no layer comes from {node!r}, so it stays in 8 bits")
    for node in plan.wide_ends:
        if not (outputs := network.outputs_of(node)):
            warnings.append(f"no output layer follows {node!r}, so that output stays in 8 bits")
        names += map(network.bare, outputs)
    return list(dict.fromkeys(names))


def _named_heads(path: Path, keys: Iterable[str], heads: list[list[str]]) -> str:
    """The thresholds stay as the user may have set them."""
    with blaming(path, "no longer has a decoder for each stride"):
        config = json.loads(read_text(path))
        for decoder, layers in zip(config["bbox_decoders"], heads, strict=True):
            decoder.update(zip(keys, layers, strict=True))
    return as_json(config)


def _with_lines(path: Path, lines: Iterable[str]) -> str:
    """The user's own changes outside the two marks stay."""
    before, _, rest = read_text(path).partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise QoptError(f"{path} has lost the two comments that mark qopt's lines", "export again")
    return before + "\n".join([BEGIN, *lines, END]) + after
