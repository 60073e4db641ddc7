"""Bring a model to the form that every vendor's writer takes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from qopt.data.dataset import Dataset
from qopt.data.feeds import Feed
from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph, Node, Value
from qopt.graph.float_ports import strip_port_casts
from qopt.graph.info import QuantizationRecord, update_info
from qopt.graph.traits import is_activation
from qopt.options import ExportOptions, HeadOptions, Progress
from qopt.qgraph.graph import QuantizedGraph
from qopt.quant.decoding import decoding_nodes
from qopt.quant.widths import EVERY_TENSOR, FLOAT16, INT8, INT16, Precision, parse
from qopt.rewriter.edits import parsers
from qopt.rewriter.sweep import Sweep
from qopt.rewriter.versions import lower_ir_version, lower_opset, raise_opset
from qopt.rewriter.workspace import Workspace
from qopt.sources import GivenModel
from qopt.targets.choice import remember_target
from qopt.targets.judge import Judge
from qopt.targets.target import Target
from qopt.tasks.head import Head
from qopt.vendors.common import inputs
from qopt.vendors.common.handover import Handover, keep_on_host
from qopt.vendors.common.heads import find_head, options_for, renamed_head
from qopt.vendors.common.names import rename
from qopt.vendors.common.unquantize import unquantize

# 16-bit quantizers raise a model's opset, and no vendor's importer is known to read so high.
_TOP_OPSET, _SAFE_OPSET, _LAST_OPSET_OF_IR_8 = 20, 17, 18
_PROBES = 2  # inputs on which the folder is compared with the given model


def prepare(
    graph: Graph,
    given: GivenModel,
    dataset: Dataset,
    options: ExportOptions,
    *,
    task: HeadOptions,
    unrounded: Head | None = None,
    precision: Precision | None,
    tail: Graph | None,
    weights: Graph | None,
    progress: Progress,
) -> Handover:
    """`graph` is in float32 or in QDQ form. It is changed in place, as are `tail` and `weights`.

    `unrounded` is the head that the model had before it was quantized, if that is known.
    """
    target, info, warnings = given.target, graph.info, list[str]()
    strip_port_casts(graph)
    quantized, notes = unquantize(graph)
    was_quantized, precisions = bool(quantized.params), dict[Value, str]()
    if weights is not None:
        precisions = _widths_for(weights, quantized)
        graph, quantized = weights, QuantizedGraph(weights)
        notes.append(
            "the vendor's tool gets the float weights and rounds them itself, so "
            "--effort best gains nothing"
        )
    default, asked = _asked_precisions(quantized, precision, notes)
    if FLOAT16 in (default, *asked.values()) and not target.scheme.float16:
        raise QoptError(f"{target.name} does not compute in float16", "use --precision int16")
    first = list(islice(dataset, _PROBES))
    pictures = inputs.find_pictures(graph, dataset)
    notes += inputs.unscaled_notes(pictures)
    warnings += inputs.range_warnings(pictures, first)
    _make_readable(graph, target)
    remember_target(graph, target, given.request)
    own = {v.name: picture.step.record for v, picture in pictures.items() if not picture.folded}
    update_info(graph.header, preprocessing=graph.info.preprocessing | own)
    made_for, now = info.target, graph.info.target
    if made_for and now and was_quantized and made_for.chip != now.chip:
        warnings.append(f"the model was quantized for {made_for.chip}, not {now.chip}")
    if info.quantization and info.quantization.trial:
        warnings.append("this is only a trial: --range stood in for some of the data")
    host = _host_nodes(graph, info.quantization, was_quantized)
    denied, tails = denied_nodes(graph, target, options.deny, notes), [tail] if tail else []
    tensors, nodes = rename(graph, tails)
    head, whole = find_head([graph, *tails], task, unrounded and renamed_head(unrounded, tensors))

    def renamed(feed: Feed) -> Feed:
        return {tensors.get(name, name): array for name, array in feed.items()}

    return Handover(
        target=keep_on_host(target, denied),
        quantized=quantized,
        was_quantized=was_quantized,
        default_precision=default,
        precisions=precisions | asked,
        options=options,
        whole=whole,
        head=head,
        task=options_for(head, task),
        dataset=dataset.map(renamed),
        first=list(map(renamed, first)),
        pictures=pictures,
        tails=tails,
        denied=denied,
        host=host,
        own_weights=weights is not None or not was_quantized,
        renamed_tensors=tensors,
        renamed_nodes=nodes,
        help="`qopt check` says why" + ("" if made_for else ", and `qopt rewrite` may fix that"),
        progress=progress,
        notes=notes,
        warnings=warnings,
    )


def _widths_for(plain: Graph, quantized: QuantizedGraph) -> dict[Value, str]:
    """The float graph's tensors that the quantized one has in 16 bits."""
    fix = "give the float model that `qopt rewrite` wrote and `qopt quantize` then read"
    if unquantize(plain)[0].params or not quantized.params:
        raise QoptError("--weights takes a float model, to go with a quantized MODEL", fix)
    ports = [[(v.name, v.shape) for v in (*g.inputs, *g.outputs)] for g in (quantized.graph, plain)]
    values = plain.values()
    # Quantizing may add a few tensors, whose neighbours then carry their width.
    shared = {values[v.name]: params for v, params in quantized.params.items() if v.name in values}
    if ports[0] != ports[1] or not shared:
        raise QoptError("the model of --weights has other tensors than the quantized one", fix)
    return {value: INT16 for value, params in shared.items() if params.bits == 16}


def _asked_precisions(
    quantized: QuantizedGraph, precision: Precision | None, notes: list[str]
) -> tuple[str, dict[Value, str]]:
    """That of all tensors, and those of the tensors that the caller has named."""
    graph, asked = quantized.graph, parse(precision or {})
    default = asked.pop(EVERY_TENSOR, INT8)
    if quantized.params and default == INT8 and asked:
        raise QoptError(
            "--precision names a tensor, and the model is quantized already",
            "give it to `qopt quantize`, or export the float model",
        )
    tensors = {n.name: n.results[0] for n in graph if is_activation(n.results[0])}
    tensors |= {name: value for name, value in graph.values().items() if is_activation(value)}
    for name in asked.keys() - tensors.keys():
        raise unknown_name("float tensor", name, filter(None, tensors))
    if default != INT8 and (quantized.params or quantized.constants):
        quantized.params, quantized.constants = {}, {}
        notes.append(
            f"--precision {default} drops the model's ranges, and leaves its weights rounded; "
            "export the float model to get them unrounded"
        )
    return default, {tensors[name]: kind for name, kind in asked.items()}


def _host_nodes(
    graph: Graph, quantized: QuantizationRecord | None, is_quantized: bool
) -> list[Node]:
    """What must stay in float: as `quantize` recorded it, or a float model's decoding."""
    if not is_quantized:
        decoding = decoding_nodes(graph, {})
        return [node for node in graph.ordered() if node in decoding]
    names = set(quantized.host if quantized else ())
    return [node for node in graph.ordered() if any(v.name in names for v in node.results)]


def _make_readable(graph: Graph, target: Target) -> None:
    limits = target
    if not target.top_opset:
        limits = replace(target, top_opset=_TOP_OPSET, safe_opset=_SAFE_OPSET)
    space = Workspace(graph, limits)
    raise_opset(space)
    lower_opset(space, Sweep(space), expands=bool(target.top_opset))
    parsers.spell_out(space)
    lower_ir_version(
        graph, target.top_ir_version or (8 if graph.opset <= _LAST_OPSET_OF_IR_8 else 10)
    )
    graph.journal.clear()


def denied_nodes(
    graph: Graph, target: Target, names: Sequence[str], notes: list[str]
) -> list[Node]:
    """What `--deny` keeps on the host. It cannot take a node out of a fused pattern."""
    if not names:
        return []
    nodes, judge, denied = graph.ordered(), Judge(graph, target), list[Node]()
    by_name = {value.name: node for node in nodes for value in node.results}
    by_name |= {node.name: node for node in nodes if node.name}
    for name in names:
        if of_kind := [node for node in nodes if node.op == name]:
            denied += of_kind
        elif name not in by_name:
            raise unknown_name("node or operator", name, [*by_name, *(node.op for node in nodes)])
        elif pattern := judge.pattern_around(by_name[name]):
            raise QoptError(
                f"{by_name[name]!r} is part of {pattern[0]}, and the deny list does not reach "
                "into that",
                "cut the model before it with `qopt rewrite --end`",
            )
        else:
            denied.append(by_name[name])
    reached = [node for node in denied if not judge.pattern_around(node)]
    if len(reached) < len(denied):
        notes.append("the deny list does not reach the nodes inside fused patterns")
    return reached
