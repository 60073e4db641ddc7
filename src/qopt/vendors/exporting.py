"""Have the vendor's writer fill a folder, compare it with the given model, and report."""

from pathlib import Path

from qopt.graph.runtime import RunError
from qopt.vendors.common import agreement, text
from qopt.vendors.common.folder import MANIFEST, Draft
from qopt.vendors.common.handover import Written
from qopt.vendors.preparing import Prepared
from qopt.vendors.reports import Agreement, ExportReport
from qopt.vendors.request import Request, require_fixed_inputs, takes_float_weights, writer_of

__all__ = ["Export", "Request", "require_fixed_inputs", "takes_float_weights", "writer_of"]

_LEAST_DB = {False: 40, True: 10}  # by whether the given model is quantized


class Export:
    def __init__(self, request: Request) -> None:
        self._request, self._given = request, Prepared(request)
        self._handover = self._given.handover

    def write(self, draft: Draft) -> tuple[ExportReport, dict[str, object]]:
        """Returns the report, and the facts for the manifest."""
        handover, samples = self._handover, self._handover.samples
        written: Written = self._given.writer.write(handover, draft)
        tails = {f"tail{i + 1 if i else ''}.onnx": tail for i, tail in enumerate(handover.tails)}
        for name, tail in tails.items():
            draft.model(name, tail)
        own_tails = list(tails)[: len(tails) - self._given.takes_tail]
        agreed = self._agreement(
            [draft.path / name for name in written.float_models + own_tails], written
        )
        verified = not self._request.verify if agreed is None else self._agrees(agreed)
        denied = {node.label for nodes in handover.denied.values() for node in nodes}
        denied.update(node.label for node in handover.host)
        refused = [node for node in written.check.cpu_nodes if node.name not in denied]
        self._remark(len(refused), written.check.obstacles)
        own = {value.name for value in handover.graph.inputs}
        page = text.readme(
            handover.target.vendor,
            target=handover.target,
            form=written.form,
            commands=written.commands,
            quantized=self._given.was_quantized,
            calibration=samples.written if samples else 0,
            tails=tails,
            tails_read_inputs=any(v.name in own for tail in tails.values() for v in tail.inputs),
            sizings={v.name: p.sizing for v, p in handover.pictures.items() if p.sizing},
            risks=written.check.warnings,
            notes=handover.notes,
            warnings=handover.warnings,
            **written.readme,
        )
        draft.text("README.md", page)
        report = ExportReport(
            ok=verified and not refused and not written.check.obstacles,
            folder=str(self._request.folder),
            files=draft.listing(),
            form=written.form,
            calibration_inputs=samples.written if samples else 0,
            renamed=self._given.renamed_tensors,
            commands=written.commands,
            agreement=agreed,
            verified=verified,
            check=written.check,
            notes=handover.notes,
            warnings=handover.warnings,
        )
        renamed = {"tensors": self._given.renamed_tensors, "nodes": self._given.renamed_nodes}
        return report, {"vendor": handover.target.vendor, "renamed": renamed, "plan": written.plan}

    def _remark(self, refused: int, obstacles: list[str]) -> None:
        handover, samples = self._handover, self._handover.samples
        handover.warnings += obstacles
        if refused:
            handover.warnings.append(
                f"{refused:,} of the model's nodes are off the NPU; {handover.help}"
            )
        if handover.is_trial:
            handover.warnings.append("this is only a trial: --range stood in for some of the data")
        if count := len(self._given.renamed_tensors) + len(self._given.renamed_nodes):
            handover.notes.append(
                f"{count:,} names were unfit for the vendor's files and were changed; "
                f"{MANIFEST} maps them"
            )
        if samples:
            handover.notes += samples.feeds.notes
            if 0 < samples.written < max(samples.seen, samples.feeds.count or 0):
                how = "spread evenly over the data" if samples.feeds.count else "the first ones"
                handover.notes.append(f"{samples.written:,} inputs are enough here: {how}")

    def _agreement(self, files: list[Path], written: Written) -> Agreement | None:
        given, warnings = self._given, self._handover.warnings
        renamed, real = given.renamed_tensors, self._handover.samples is not None
        whose = f"the first {len(given.probes)} of your inputs" if real else "one random input"
        codings = {renamed.get(v.name, v.name): coding for v, coding in given.codings.items()}
        try:
            found = agreement.compare(
                self._request.model, files, given.probes, written.feed, renamed, codings, whose
            )
        except RunError as error:
            warnings.append(f"the folder's models were not compared with yours: {error}")
            return None
        if not self._agrees(found):
            why = "; `qopt analyze` shows whether quantization loses that much"
            warnings.append(
                f"the exported model agrees with the given one to only {found.sqnr_db} dB"
                + why * given.was_quantized
            )
        return found

    def _agrees(self, found: Agreement) -> bool:
        quantized = self._given.was_quantized
        # On noise a quantized model may be far from its float form, and all be well.
        telling = self._handover.samples is not None or not quantized
        return not telling or found.sqnr_db is None or found.sqnr_db >= _LEAST_DB[quantized]
