"""Bring a model to the form that every vendor's writer takes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph, Node
from qopt.graph.float_ports import has_other_floats, strip_port_casts
from qopt.graph.info import QuantizationRecord, update_info
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, open_model
from qopt.graph.tails import is_tail_of_another, stray_tail, tail_path
from qopt.quant.decoding import decoding_nodes
from qopt.quant.widths import FLOAT16
from qopt.rewriter.edits import parsers
from qopt.rewriter.edits.retype import to_float32
from qopt.rewriter.sweep import Sweep
from qopt.rewriter.versions import lower_ir_version, lower_opset
from qopt.rewriter.workspace import Workspace
from qopt.targets.choice import remember_target
from qopt.targets.target import Target
from qopt.vendors.common import agreement, inputs
from qopt.vendors.common.choices import Choices
from qopt.vendors.common.folder import check_destination, check_writable_folder
from qopt.vendors.common.handover import Handover
from qopt.vendors.common.names import rename
from qopt.vendors.common.unquantize import unquantize
from qopt.vendors.request import Request, require_fixed_inputs, writer_of

# 16-bit quantizers raise a model's opset, and no vendor's importer is known to read so high.
_TOP_OPSET, _SAFE_OPSET, _LAST_OPSET_OF_IR_8 = 20, 17, 18


class Prepared:
    """The `handover`, and what is needed to compare the result with the given model."""

    def __init__(self, request: Request) -> None:
        self._request, self._sources = request, list[Path]()
        check_writable_folder(request.folder)
        graph = self._load(request.model, request.shapes)
        tail_notes, tail_warnings = list[str](), list[str]()
        tails = self._given_tails(graph, tail_notes, tail_warnings)
        target = request.target.resolve(graph)
        self.writer = writer_of(target, request)
        require_fixed_inputs(graph)
        made_for = graph.info.target
        retyped = to_float32(graph) if has_other_floats(graph) else []
        strip_port_casts(graph)
        under, notes = unquantize(graph)
        choices = Choices(under.params, under.constants)
        notes += [f"{edit}, since the vendor's tool reads only that" for edit in retyped]
        self.was_quantized = choices.is_quantized
        self.codings = dict(choices.codings)
        quantized = graph.info.quantization
        steps = inputs.preprocessing_steps(
            graph, request.mean, request.std, request.swap_rb, request.resize
        )
        if request.weights is not None:
            graph, choices = _with_weights(graph, choices, self._load(request.weights, None))
            notes.append(
                "the vendor's tool gets the float weights and quantizes afresh: only the choice of "
                "16-bit layers carries over, and --effort best gains nothing"
            )
        samples = None
        if request.data is not None:
            samples = inputs.Samples(graph, request.data, steps, request.progress)
        pictures = inputs.find_pictures(graph, steps, samples)
        self.probes = (
            samples.first if samples else agreement.random_samples(graph, choices, pictures)
        )
        notes += choices.ask(graph, request.precision)
        notes += inputs.unscaled_notes(pictures)
        if FLOAT16 in (choices.everywhere, *choices.named.values()) and not target.scheme.float16:
            raise QoptError(f"{target.name} does not compute in float16", "use --precision int16")
        notes += tail_notes
        self.takes_tail = bool(tails)
        check_destination(request.folder, self._sources + (samples.sources if samples else []))
        _make_readable(graph, target)
        remember_target(graph, target, request.target)
        host = _host_nodes(graph, quantized, self.was_quantized)
        self.handover = Handover(
            target=target,
            graph=graph,
            choices=choices,
            pictures=pictures,
            samples=samples,
            tails=tails,
            denied=_denied(graph, request.deny),
            host=host,
            nms=request.nms,
            own_weights=request.weights is not None or not self.was_quantized,
            help="`qopt check` says why"
            + ("" if made_for else ", and `qopt rewrite` may mend that"),
            notes=notes,
            warnings=[*tail_warnings, *inputs.range_warnings(pictures, samples)],
        )
        now = graph.info.target
        if made_for and now and self.was_quantized and made_for.chip != now.chip:
            self.handover.warnings.append(
                f"the model was quantized for {made_for.chip}, not {now.chip}"
            )
        _remember_pictures(self.handover)
        self.renamed_tensors, self.renamed_nodes = rename(graph, tails)

    def _load(self, model: ModelLike, shapes: Shapes | None) -> Graph:
        source = open_model(model)
        graph = load(source, shapes)
        self._sources += source.files()
        return graph

    def _given_tails(self, graph: Graph, notes: list[str], warnings: list[str]) -> list[Graph]:
        """The caller's, or the one that `rewrite` left beside the model."""
        model, given = self._request.model, self._request.tail
        if given is None and isinstance(model, str | os.PathLike):
            beside = tail_path(Path(model))
            if beside.is_file():
                if not stray_tail(Path(model)) and not _unfed(
                    graph, tail := self._load(beside, None)
                ):
                    notes.append(f"took {beside} as the host's tail")
                    return [tail]
                warnings.append(
                    f"{beside} was left out, since nothing shows that it was cut off this model; "
                    "if it is the model's tail, pass it with --tail"
                )
        if given is None:
            return []
        tail, fix = self._load(given, None), "give the tail that `qopt rewrite` cut off this model"
        for name in _unfed(graph, tail):
            raise QoptError(f"the tail takes {name!r}, which the model does not give", fix)
        if is_tail_of_another(graph.header, tail.header):
            raise QoptError("the tail was cut off another model", fix)
        return [tail]


def _with_weights(quantized: Graph, choices: Choices, plain: Graph) -> tuple[Graph, Choices]:
    """The float graph, with the widths that the quantized one has for its tensors."""
    fix = "give the float model that `qopt rewrite` wrote and `qopt quantize` then read"
    if unquantize(plain)[0].params or not choices.is_quantized:
        raise QoptError("--weights takes a float model, to go with a quantized MODEL", fix)
    ports = [[(v.name, v.shape) for v in (*g.inputs, *g.outputs)] for g in (quantized, plain)]
    values, wide = plain.values(), [value for value in choices.codings if choices.is_wide(value)]
    # Quantizing may add a few tensors, whose neighbours then carry their width.
    shared = sum(value.name in values for value in choices.codings)
    if ports[0] != ports[1] or not shared:
        raise QoptError("the model of --weights has other tensors than the quantized one", fix)
    return plain, Choices(
        named={
            values[value.name]: choices.precision(value) for value in wide if value.name in values
        }
    )


def _host_nodes(
    graph: Graph, quantized: QuantizationRecord | None, is_quantized: bool
) -> list[Node]:
    """What must stay in float: as `quantize` recorded it, or a float model's decoding."""
    if not is_quantized:
        decoding = decoding_nodes(graph, {})
        return [node for node in graph.ordered() if node in decoding]
    names = set(quantized.host if quantized else ())
    found = {node for node in graph if any(value.name in names for value in node.results)}
    return [node for node in graph.ordered() if node in found]


def _unfed(graph: Graph, tail: Graph) -> list[str]:
    at_hand = {value.name for value in (*graph.inputs, *graph.outputs)} | tail.defaults.keys()
    return [value.name for value in tail.inputs if value.name not in at_hand]


def _make_readable(graph: Graph, target: Target) -> None:
    limits = (
        target
        if target.top_opset
        else replace(target, top_opset=_TOP_OPSET, safe_opset=_SAFE_OPSET)
    )
    space = Workspace(graph, limits)
    parsers.raise_opset(space)
    lower_opset(space, Sweep(space), expands=bool(target.top_opset))
    parsers.spell_out(space)
    lower_ir_version(
        graph, target.top_ir_version or (8 if graph.opset <= _LAST_OPSET_OF_IR_8 else 10)
    )
    graph.journal.clear()


def _denied(graph: Graph, names: Sequence[str]) -> dict[str, list[Node]]:
    nodes, denied = graph.ordered(), dict[str, list[Node]]()
    by_name = {value.name: node for node in nodes for value in node.results}
    by_name |= {node.name: node for node in nodes if node.name}
    for name in dict.fromkeys(names):
        if of_kind := [node for node in nodes if node.op == name]:
            denied[name] = of_kind
        elif name in by_name:
            denied.setdefault("", []).append(by_name[name])
        else:
            raise unknown_name("node or operator", name, [*by_name, *(node.op for node in nodes)])
    return denied


def _remember_pictures(handover: Handover) -> None:
    own = {v.name: p.step.record for v, p in handover.pictures.items() if not p.folded}
    update_info(handover.graph.header, preprocessing=handover.graph.info.preprocessing | own)
