"""Have the vendor fill a folder, compare that with the given model, and report."""

import shlex
from dataclasses import asdict

import msgspec

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.dims import show_shape
from qopt.graph.runtime import RunError
from qopt.graph.source import ModelLike
from qopt.options import ExportOptions
from qopt.targets.target import Target
from qopt.tasks.head import DETECTION_TASKS
from qopt.vendors import recording
from qopt.vendors.common import agreement, photo, text
from qopt.vendors.common.folder import MANIFEST, REFERENCE, Draft
from qopt.vendors.common.handover import Handover, Written
from qopt.vendors.common.inputs import input_taken_two_ways
from qopt.vendors.reports import Agreement, ExportReport
from qopt.vendors.vendor import Vendor, all_vendors, vendor_of

_LEAST_DB = {False: 40, True: 10}  # by whether the given model is quantized


def exporting_vendor(
    graph: Graph, target: Target, options: ExportOptions, has_weights: bool = False
) -> Vendor:
    """The target's vendor, once all that needs no long work is checked."""
    flags = {"--deny": bool(options.deny), "--weights": has_weights}
    if (vendor := vendor_of(target, flags)) is None:
        raise QoptError(
            f"the target {target.name} names no vendor, so qopt knows no files to write for it",
            "give its compiler the model of `qopt rewrite` or `qopt quantize`, or set vendor in "
            f"its target.toml to one of {', '.join(all_vendors())}",
        )
    for value in graph.inputs:
        if not value.is_fixed and value.name not in graph.defaults:
            sizes = [size if isinstance(size, int) else "SIZE" for size in value.shape or [None]]
            if len(sizes) > 1 and sizes[0] == "SIZE":  # the batch
                sizes[0] = 1
            raise QoptError(
                f"input {value.name!r} has shape {show_shape(value.shape)}, which is not fixed",
                "pin it with --shape " + shlex.quote(f"{value.name}={','.join(map(str, sizes))}"),
            )
    return vendor


def write_folder(
    vendor: Vendor, handover: Handover, draft: Draft, given: ModelLike, verify: bool
) -> ExportReport:
    """`given` is the model that the handover was made from, for the folder to agree with."""
    given_tails, probes = len(handover.tails), agreement.probes(handover)
    no_program = photo.why_no_program(handover)
    steps = {value.name: picture.step.record for value, picture in handover.pictures.items()}
    unfit_names = len(handover.renamed_tensors) + len(handover.renamed_nodes)
    written = vendor.write(handover, draft)
    where = REFERENCE if written.head else ""
    tails = {f"{where}tail{i + 1 if i else ''}.onnx": tail for i, tail in enumerate(handover.tails)}
    for name, tail in tails.items():
        draft.model(name, tail)
    parts = written.float_models + list(tails)[: len(tails) - given_tails]
    try:
        agreed = agreement.compare(given, [draft.path / p for p in parts], probes, written.feed)
    except RunError as error:
        handover.warnings.append(f"the folder's models were not compared with yours: {error}")
        agreed = None
    verified = not verify if agreed is None else _agrees(handover, agreed)
    on_purpose = {node.label for node in handover.denied + handover.host}
    refused = sum(node.name not in on_purpose for node in written.check.cpu_nodes)
    _remark(handover, written, refused, unfit_names)
    speed = recording.speed_of(handover, written, draft)
    for_host = {} if written.head else tails
    if input_taken_two_ways([handover.graph, *for_host.values()]):
        no_program = "the model and its tail take the photo in two forms"
    if not no_program:
        draft.text(photo.PROGRAM, photo.program(handover, written, list(for_host)))
    draft.text("README.md", _readme(handover, written, for_host, no_program, vendor.records))
    renamed = {"tensors": handover.renamed_tensors, "nodes": handover.renamed_nodes}
    draft.facts = {
        "vendor": handover.target.vendor,
        "renamed": renamed,
        "plan": written.plan,
        "models": [*written.float_models, *tails],
        "preprocessing": msgspec.to_builtins(steps),
        "sigmoid_steps": written.sigmoid_steps,
        "head": asdict(handover.task),
        "thresholds": asdict(written.thresholds or handover.thresholds()),
    }
    if vendor.records:
        foreseen = recording.write_record(handover, written, draft, speed)
        draft.facts["foreseen"] = msgspec.to_builtins(foreseen)
    return ExportReport(
        ok=verified and not refused and not written.check.obstacles,
        folder=str(draft.destination),
        files=draft.listing(),
        form=written.form,
        head=handover.head.description,
        calibration_inputs=handover.inputs_written,
        renamed=handover.renamed_tensors,
        commands=written.commands,
        agreement=agreed,
        verified=verified,
        check=written.check,
        speed=speed,
        notes=handover.notes,
        warnings=handover.warnings,
    )


def _agrees(handover: Handover, found: Agreement) -> bool:
    quantized = handover.was_quantized
    # On noise a quantized model may be far from its float form, and all be well.
    telling = handover.dataset.has_data or not quantized
    if not telling or found.sqnr_db is None or found.sqnr_db >= _LEAST_DB[quantized]:
        return True
    handover.warnings.append(
        f"the exported model agrees with the given one to only {found.sqnr_db} dB"
        + "; `qopt analyze` shows whether quantization loses that much" * quantized
    )
    return False


def _remark(handover: Handover, written: Written, refused: int, unfit_names: int) -> None:
    handover.warnings += written.check.obstacles
    if (limits := written.thresholds) and handover.head.selection == "nms":
        handover.notes.append(
            f"the model's own NMS is replaced by the vendor's, with a score threshold of "
            f"{limits.score:g} and an IoU threshold of {limits.iou:g}"
        )
    if refused:
        handover.warnings.append(
            f"{refused:,} of the model's nodes are off the NPU; {handover.help}"
        )
    options = handover.options
    asked = {options.score_threshold, options.iou_threshold, options.max_detections}
    if handover.head.task not in DETECTION_TASKS and asked != {None}:
        handover.warnings.append(
            f"the thresholds were not used, since the model is {handover.head.description}"
        )
    if unfit_names:
        handover.notes.append(
            f"{unfit_names:,} names were unfit for the vendor's files and were changed; "
            f"{MANIFEST} maps them"
        )
    handover.notes += handover.dataset.notes


def _readme(
    handover: Handover, written: Written, tails: dict[str, Graph], no_program: str, records: bool
) -> str:
    own = {value.name for value in handover.graph.inputs}
    return text.readme(
        handover.target.vendor,
        target=handover.target,
        form=written.form,
        commands=written.commands,
        quantized=handover.was_quantized,
        calibration=handover.inputs_written,
        tails=tails,
        no_program=no_program,
        records=records,
        head=handover.head,
        tails_read_inputs=any(v.name in own for tail in tails.values() for v in tail.inputs),
        sizings={v.name: p.sizing for v, p in handover.pictures.items() if p.sizing},
        risks=written.check.warnings,
        notes=handover.notes,
        warnings=handover.warnings,
        **written.readme,
    )
