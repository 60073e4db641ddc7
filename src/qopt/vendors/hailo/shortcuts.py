"""The model script lines that an attention needs, for the warnings that name them.

Those against "More than one output is not supported for layer matmul1" name layers. The parser's
numbering of layers is not known, so real names come only from its own files.
"""

from dataclasses import replace
from pathlib import Path

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.reports import CheckReport, Risk
from qopt.vendors.hailo.network import Layer, bare_name, read_layers, without_net

RULE = "attention_fan_out"
NO_RESHAPES = "allocator_param(automatic_reshapes=disabled)"
REPORTED_LINES = (
    "shortcut1 = shortcut(matmul1, [reduce_max_softmax1, ew_sub_softmax1])",
    NO_RESHAPES,
)
_OTHER_NAMES = "# The names in the reports. Yours may differ: --har reads them from your .har."
TRANSFORMER_RULE = "transformer_script"
TRANSFORMER_LINES = (
    "pre_quantization_optimization(matmul_correction, layers={matmul*}, "
    "correction_type=zp_comp_block)",
    "pre_quantization_optimization(ew_add_fusing, policy=disabled)",
    "model_optimization_config(negative_exponent, layers={*}, rank=0)",
    "quantization_param({ew_add*}, precision_mode=a16_w16)",
)


def review(report: CheckReport, graph: Graph, har: Path | None, compiler: bool) -> CheckReport:
    layers = None if har is None else read_layers(Path(har))

    def completed(risk: Risk) -> Risk:
        if risk.rule == TRANSFORMER_RULE:
            return replace(risk, script=list(TRANSFORMER_LINES))
        if risk.rule != RULE:
            return risk
        if layers is None:
            return replace(risk, script=[_OTHER_NAMES, *REPORTED_LINES])
        lines, missing = find_shortcuts(_known_as(graph, risk.nodes), layers, str(har))
        if not lines:
            raise QoptError(
                f"no matmul layer of {har} comes from {missing[0]!r} and feeds a softmax",
                "give the .har that was parsed from this very model",
            )
        lines += [f"# No such layer in the network: {label!a}" for label in missing]
        return replace(risk, script=[*lines, NO_RESHAPES])

    return replace(report, warnings=list(map(completed, report.warnings)))


def _known_as(graph: Graph, labels: list[str]) -> dict[str, set[str]]:
    """Each node's names: its own, and those that it had before a rewrite."""
    sources = {node.label: node.origin.sources for node in graph if node.origin}
    return {label: {label, *sources.get(label, ())} for label in labels}


def find_shortcuts(
    nodes: dict[str, set[str]], layers: dict[str, Layer], file: str
) -> tuple[list[str], list[str]]:
    """The lines, and the nodes for which the network has no layer."""
    taken = set(map(without_net, layers))
    fresh = (f"shortcut{n}" for n in range(1, len(layers) + len(nodes) + 1))
    free, lines, missing = (name for name in fresh if name not in taken), [], []
    for label, names in nodes.items():
        found = [
            layer
            for layer in layers.values()
            if layer.type == "matmul" and not names.isdisjoint(layer.original_names)
        ]
        if len(found) > 1:
            raise QoptError(
                f"{len(found)} matmul layers of {file} come from {label!r}",
                "give the .har of `hailo parser`, from a model whose node names are unique",
            )
        readers = _softmax_readers(found[0], layers) if found else []
        if readers:
            source, *bare = (bare_name(name, file) for name in (found[0].name, *readers))
            lines.append(f"{next(free)} = shortcut({source}, [{', '.join(bare)}])")
        else:
            missing.append(label)
    return lines, missing


def _softmax_readers(matmul: Layer, layers: dict[str, Layer]) -> list[str]:
    """The layers that will read the scores, whether or not the softmax is expanded yet."""
    readers = [layer for layer in layers.values() if matmul.name in layer.inputs]
    whole = [layer for layer in readers if layer.type == "softmax"]
    if not whole and not any("softmax" in without_net(layer.name) for layer in readers):
        return []
    return [
        name
        for layer in readers
        for name in (_parts(without_net(layer.name)) if layer in whole else [layer.name])
    ]


def _parts(softmax: str) -> list[str]:
    block, mark, name = softmax.rpartition("__")  # a block's name stays in front
    return [f"{block}{mark}{part}_{name}" for part in ("reduce_max", "ew_sub")]
