"""Sum up a graph's verdicts as the report of `check`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import groupby

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node
from qopt.graph.cost import macs
from qopt.graph.dims import Free
from qopt.graph.old_opsets import stated_opset
from qopt.graph.quantized import WIDE_CODES, WIDE_OPSET
from qopt.reports import Attempt, CheckReport, CpuNode, Risk, Stretch, TargetChoice
from qopt.rulelang.examples import prose
from qopt.rulelang.outcomes import Reason
from qopt.rulelang.rule import Rule
from qopt.targets.defaults import lacks_what_exporters_write
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.target import Target

UNKNOWN = "unknown"


def survey(judge: Judge, tried: Mapping[Node, Mapping[str, Reason]] | None = None) -> CheckReport:
    graph, target = judge.graph, judge.target
    partition = Partition(judge)
    left = [node for node in partition.nodes if not partition.on_npu(node)]
    work = {node: macs(node) for node in partition.nodes}
    total = sum(work.values())
    on_npu = total - sum(work[node] for node in left)
    obstacles = []
    if 0 < target.top_opset < graph.opset and not _only_for_pairs(graph):
        obstacles.append(
            f"opset {graph.opset} is above {target.top_opset}, the last that the SDK reads"
        )
    if (opset := stated_opset(graph)) < target.least_opset:
        obstacles.append(
            f"opset {opset} is below {target.least_opset}, the first that the SDK reads"
        )
    accepting = Counter(v.rule for v in partition.verdicts.values() if v.status == "accepted")
    evidence = Counter[str]()
    for rule, count in accepting.items():
        evidence[_stated(rule, "Evidence").removesuffix(".")] += count
    return CheckReport(
        ok=not left and not obstacles,
        target=TargetChoice(
            name=target.name,
            sdk=target.sdk,
            soc=target.soc,
            assumed=list(target.assumed),
            basis=target.basis,
        ),
        opset=opset,
        ir_version=graph.header.ir_version,
        nodes=len(graph),
        npu_nodes=len(graph) - len(left),
        subgraphs=len(partition.subgraphs),
        macs=total,
        npu_macs=on_npu,
        npu_share=on_npu / total if total else 1 - len(left) / max(len(graph), 1),
        cpu_nodes=[_cpu_node(n, partition, target, (tried or {}).get(n, {})) for n in left],
        free_inputs={
            value.name: [str(dim) if isinstance(dim, Free) else dim for dim in value.shape or ()]
            for value in graph.inputs
            if not value.is_fixed and value.dtype
        },
        obstacles=obstacles,
        warnings=[*_whole_model_risks(graph, target, partition), *_node_risks(judge, partition)],
        evidence={strength: count for strength, count in evidence.most_common() if strength},
        stretches=list(_stretches(partition, work)),
    )


def _stretches(partition: Partition, work: dict[Node, int]) -> Iterator[Stretch]:
    """Without the dequantized weights that only the CPU reads, which are in no subgraph."""
    places = {node: at for at, group in enumerate(partition.subgraphs) for node in group}
    placed = (node for node in partition.nodes if node in places or not partition.on_npu(node))
    numbers: dict[int, int] = {}
    for place, run in groupby(placed, places.get):
        nodes = list(run)
        ops = [node.op for node in nodes]
        yield Stretch(
            subgraph=None if place is None else numbers.setdefault(place, len(numbers)),
            nodes=len(nodes),
            macs=sum([work[node] for node in nodes]),
            first=nodes[0].label,
            ops=dict(Counter(ops).most_common()) if len(ops) > 1 else {ops[0]: 1},
        )


def _only_for_pairs(graph: Graph) -> bool:
    """16-bit pairs need opset 21 and its IR version, and `export` takes them off again."""
    pairs = (node for node in graph if node.kind == QUANTIZE)
    wide = any(node.results[0].dtype in WIDE_CODES for node in pairs)
    return wide and graph.opset == WIDE_OPSET


@lru_cache(maxsize=1024)
def _stated(rule: Rule | None, label: str) -> str:
    """The paragraph of a rule's docstring that begins with `label:`."""
    ending = r"\n\n|\n(?:Source|Evidence|Otherwise|Remedy):|\Z"
    found = rule and re.search(rf"^{label}:(.*?)(?:{ending})", prose(rule), re.S | re.M)
    return " ".join(found[1].split()) if found else ""


def _cpu_node(
    node: Node, partition: Partition, target: Target, tried: Mapping[str, Reason]
) -> CpuNode:
    verdict = partition.verdicts[node]
    status: str = verdict.status
    rule, reason, evidence = verdict.rule, verdict.reason, ""
    assert reason is not None
    if status == "rejected":
        stated = _stated(rule, "Otherwise") or _stated(rule, "Evidence")
        evidence = (stated if rule else target.unlisted).removesuffix(".")
        status = (
            "cut" if rule and rule.kind == "cut" else UNKNOWN if evidence == UNKNOWN else status
        )
    return CpuNode(
        name=node.label,
        op=node.kind if node.domain else node.op,
        status=status,
        rule=rule.name if rule else None,
        needs=reason.needs,
        found=reason.found,
        tried=[Attempt(rule=name, needs=why.needs, found=why.found) for name, why in tried.items()],
        evidence=evidence,
    )


def _node_risks(judge: Judge, partition: Partition) -> Iterator[Risk]:
    for rule, nodes in judge.warnings(partition.subgraphs).items():
        yield Risk(
            rule=rule.name,
            message=rule.summary or rule.name,
            remedy=_stated(rule, "Remedy"),
            nodes=[n.label for n in nodes],
            evidence=_stated(rule, "Evidence").removesuffix("."),
        )


def _whole_model_risks(graph: Graph, target: Target, partition: Partition) -> Iterator[Risk]:
    def risk(rule: str, message: str, remedy: str) -> Risk:
        return Risk(rule=rule, message=message, remedy=remedy, nodes=[])

    if target.needs_patch:
        yield risk(
            "patched_firmware",
            f"SDK {target.sdk} needs patched firmware and libraries on the {target.soc}; a stock "
            "board cannot run what it compiles.",
            f"Update the board, or give --soc {target.soc} without --sdk for its newest stock SDK.",
        )
    count = len(partition.subgraphs)
    if 0 < target.most_subgraphs < count:
        yield risk(
            "too_many_subgraphs",
            f"The model falls into {count} subgraphs; the NPU takes only the "
            f"{target.most_subgraphs} largest, and the rest runs on the CPU too.",
            "Remove the CPU nodes that part them, or cut the model with --end or --cut-tail.",
        )
    quantized = graph.has_pairs and any(node.kind in (QUANTIZE, DEQUANTIZE) for node in graph)
    most = target.most_quantized_nodes if quantized else target.most_nodes
    largest = max(map(len, partition.subgraphs), default=0)
    if 0 < most < largest:
        yield risk(
            "too_many_nodes",
            f"A subgraph has {largest} nodes, and the limit is {most}.",
            "Cut the model in two with --end, and compile each part.",
        )
    if 0 < target.top_ir_version < graph.header.ir_version and not _only_for_pairs(graph):
        yield risk(
            "ir_version",
            f"The model has IR version {graph.header.ir_version}; the SDK is only known to read "
            f"{target.top_ir_version}.",
            "`qopt rewrite` lowers it where the model's types allow.",
        )
    sparse = (lacks_what_exporters_write(node, graph.opset) for node in graph)
    if target.explicit_attributes and any(sparse):
        yield risk(
            "default_attributes",
            "Some nodes leave attributes at their defaults, and the SDK needs them written out.",
            "`qopt rewrite` writes them.",
        )
    if any(value.name in graph.defaults for value in graph.inputs):
        yield risk(
            "inputs_with_defaults",
            "Some weights are also listed as inputs, so they do not count as constants.",
            "If no caller feeds them, rewrite with --enable freeze_defaults.",
        )
