"""Add to a folder what `confirm` needs later: record.py, and what qopt foresees."""

import inspect
import re
from dataclasses import replace
from importlib import resources

from qopt.errors import QoptError
from qopt.graph.source import open_model
from qopt.qgraph.speed import estimate_speed
from qopt.qgraph.writer import write_qdq
from qopt.quant.opset import copy_for_pairs
from qopt.reports import SpeedEstimate
from qopt.vendors.common import recorder
from qopt.vendors.common.folder import QUANTIZED, REFERENCE, Draft
from qopt.vendors.common.handover import MODEL, Handover, Written, keep_on_host
from qopt.vendors.common.recorded import Foreseen
from qopt.vendors.common.results import RECORD

_RECORDER_IMPORT = re.compile(rf"^from {recorder.__name__} import (\(.*?\)|[^\n]*)\n", re.M | re.S)
_SIBLING_IMPORT = re.compile(r"^from qopt\S* import \w+ as (\w+)$", re.M)


def speed_of(handover: Handover, written: Written, draft: Draft) -> SpeedEstimate | None:
    """Of the nodes that are in the chip's model, and that nothing keeps off the NPU."""
    nodes = open_model(draft.path / written.float_models[-1]).model.graph.node
    handed = {name for node in nodes for name in node.output}
    cut_off = [node for node in handover.graph if node.results[0].name not in handed]
    target = keep_on_host(handover.target, [*handover.host, *cut_off])
    return estimate_speed(handover.quantized, target, lambda v: 16 if handover.is_16_bit(v) else 8)


def write_record(
    handover: Handover, written: Written, draft: Draft, speed: SpeedEstimate | None
) -> Foreseen:
    draft.text(RECORD, _program(handover.target.vendor))
    check = written.check
    return Foreseen(
        target=check.target.name,
        sdk=check.target.sdk,
        soc=check.target.soc,
        model=written.float_models[-1],
        quantized=_quantized_model(handover, written, draft),
        off_npu=[node.name for node in check.cpu_nodes],
        subgraphs=check.subgraphs,
        milliseconds=(speed.milliseconds[0], speed.milliseconds[1])
        if speed and speed.milliseconds
        else None,
    )


def _program(vendor: str) -> str:
    """The vendor's script as one file that needs no qopt: it runs where the vendor's tools are."""
    script = (resources.files(f"{__package__}.{vendor}") / "record_script.py").read_text("utf-8")
    _, shared = inspect.getsource(recorder).split("from __future__ import annotations\n\n")
    script = _RECORDER_IMPORT.sub(lambda _: f"{shared}\n", script).replace("# isort: split\n", "")
    return _SIBLING_IMPORT.sub(r"import \1", script)


def _quantized_model(handover: Handover, written: Written, draft: Draft) -> str | None:
    """The file with the QDQ form of the chip's model, which is written if the folder has none."""
    if MODEL not in written.float_models:
        return MODEL
    if not handover.was_quantized:
        return None
    if not handover.params:  # the vendor's tool got the float weights
        return QUANTIZED if (draft.path / QUANTIZED).exists() else None
    if any(len(constant.axes) > 1 for constant in handover.constants.values()):
        return None  # the writer knows no blocks
    is_16_bit = any(map(handover.is_16_bit, [*handover.params, *handover.constants]))
    try:
        graph = copy_for_pairs(handover.graph, is_16_bit)
    except QoptError:
        return None
    file = REFERENCE + QUANTIZED
    draft.model(file, write_qdq(replace(handover.quantized, graph=graph).copy()))
    return file
