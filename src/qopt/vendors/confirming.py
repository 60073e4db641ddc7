"""Set what a vendor's tool or device gave beside what qopt predicted, and name each difference."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qopt.errors import QoptError, some_names
from qopt.graph.core import Value
from qopt.graph.dims import show_shape
from qopt.graph.parts import comparable_tensors
from qopt.graph.traits import ELEMENTWISE, is_activation, variables
from qopt.tasks.predictions import Prediction
from qopt.tasks.scoring.scores import agreement
from qopt.tasks.scoring.uncertainty import share_kept
from qopt.vendors.common.departures import compare_layers, compare_outputs
from qopt.vendors.common.exported import Source, fed_source
from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.common.results import RECORD, Observed, Results, open_results
from qopt.vendors.reports import (
    ERROR,
    WARNING,
    ComparedScore,
    ComparedTensor,
    ComparedTime,
    ConfirmReport,
    Disagreement,
)
from qopt.vendors.vendor import Vendor, trace_formats, vendor_of_folder

_LEAST_SHARE_KEPT = 99.0  # percent of the foreseen score
_NO_CHANCE = 50.0  # keeping less is never excused, however few the inputs
_MOST_ERROR_LENGTH = 2000


def confirm_folder(folder: RecordedFolder, path: Path) -> ConfirmReport:
    with vendor_of_folder(folder.path, folder.vendor) as vendor, open_results(path) as results:
        about = results.about
        if (about.vendor, about.models) != (folder.vendor, folder.checksums):
            raise QoptError(
                f"{path} was recorded in another folder than {folder.path}, or before it was "
                "exported again",
                f"give the folder whose {RECORD} wrote it",
            )
        seen = vendor.observe(folder, results)
        if seen.on_npu is None and not seen.feeds and not about.error:
            raise QoptError(
                f"{path} holds nothing to compare. {' '.join(seen.notes)}".strip(),
                f"run {RECORD} again",
            )
        return _Comparison(vendor, folder, results, seen).report()


@dataclass
class _Comparison:
    vendor: Vendor
    folder: RecordedFolder
    results: Results
    seen: Observed
    agreements: list[str] = field(default_factory=list)
    disagreements: list[Disagreement] = field(default_factory=list)

    def report(self) -> ConfirmReport:
        about, seen = self.results.about, self.seen
        self._failure()
        self._placement()
        outputs = self._outputs()
        score = self._score(compared_otherwise=bool(outputs))
        layers = self._layers()
        time = self._time()
        if not seen.feeds:
            seen.notes.append("No input was run, so the numbers were not compared.")
        elif self.folder.in_integers is None:
            seen.notes.append(
                "qopt did not quantize this model, so the results are held to the float model's."
            )
        return ConfirmReport(
            ok=not any(found.severity == ERROR for found in self.disagreements),
            source=about.source,
            inputs=len(seen.feeds),
            on_calibration_data=about.on_calibration_data,
            arithmetic=self.folder.in_integers[1].description if self.folder.in_integers else None,
            agreements=self.agreements,
            disagreements=self.disagreements,
            outputs=outputs,
            score=score,
            layers=layers,
            time=time,
            notes=[*about.notes, *seen.notes],
        )

    def _disagree(self, kind: str, message: str, remedy: str, **details: Any) -> None:
        found = Disagreement(kind=kind, message=message, remedy=remedy, **details)
        self.disagreements.append(found)

    def _failure(self) -> None:
        if error := self.results.about.error:
            remedy = "If the tool is set up rightly, report this with the file of --report."
            message = "The vendor's tool stopped with an error."
            self._disagree("failure", message, remedy, reason=error[:_MOST_ERROR_LENGTH])

    def _placement(self) -> None:
        """Of the float model's nodes: a Q or DQ node follows its neighbours."""
        seen, foreseen = self.seen, self.folder.foreseen
        if seen.on_npu is None:
            return
        off_npu, before = set(foreseen.off_npu), len(self.disagreements)
        nodes = [node for node in self.folder.chip.ordered() if node.name in seen.on_npu]
        if not nodes and not self.results.about.error:
            raise QoptError(
                f"the partition in {self.results.path} names no node of {foreseen.model}",
                f"compile this folder's model, and run {RECORD} again",
            )
        refused: dict[tuple[str, str], list[str]] = defaultdict(list)
        for node in nodes:
            if not seen.on_npu[node.name] and node.name not in off_npu:
                refused[node.op, seen.reasons.get(node.name, "")].append(node.name)
        for (op, reason), names in refused.items():
            self._disagree(
                "refused",
                f"qopt expected {op} {some_names(names)} on the NPU, and the vendor's tool left "
                f"{'them' if names[1:] else 'it'} off.",
                "Check that --sdk and --soc were those of the tool. If so, report this with the "
                "file of --report.",
                nodes=names,
                reason=reason,
            )
        if taken := [n.name for n in nodes if seen.on_npu[n.name] and n.name in off_npu]:
            self._disagree(
                "taken",
                f"qopt expected {some_names(taken)} off the NPU, and the vendor's tool took "
                f"{'them' if taken[1:] else 'it'}.",
                "That is a gain if the score is kept. Report it with the file of --report.",
                nodes=taken,
                severity=WARNING,
            )
        if len(self.disagreements) > before or self.results.about.error:
            return
        on_npu = sum(seen.on_npu[node.name] for node in nodes)
        self.agreements.append(
            f"The vendor's tool placed the nodes as predicted: {on_npu:,} on the NPU and "
            f"{len(nodes) - on_npu:,} off it."
        )
        if seen.subgraphs not in (None, foreseen.subgraphs):
            self._disagree(
                "subgraphs",
                f"The number of subgraphs is {seen.subgraphs}, and qopt predicted "
                f"{foreseen.subgraphs}.",
                "Each subgraph costs a round trip to the CPU. The tool's log says where it cut.",
                severity=WARNING,
            )

    def _outputs(self) -> list[ComparedTensor]:
        if not self.seen.outputs:
            return []
        outputs = [value for value in dict.fromkeys(self.folder.chip.outputs) if value.producer]
        if not all(map(self._is_given, outputs)):
            self.seen.outputs, self.seen.decoded = [], None
            return []
        # Rows that NMS or TopK chose have no fixed order or number, so only the score judges them.
        steady = comparable_tensors(self.folder.chip)
        names = [v.name for v in outputs if v.is_fixed and is_activation(v) and v in steady]
        if not names:
            return []
        compared = compare_outputs(self.folder, self.seen.feeds, self.seen.outputs, names)
        worst = min(compared, key=lambda output: (not output.departs, output.sqnr_db))
        if worst.departs:
            others = [output.name for output in compared if output.departs and output is not worst]
            self._disagree(
                "outputs",
                f"Output {worst.name!r} is noisier than expected: {_against_float(worst)}."
                + f" So {'are' if others[1:] else 'is'} {some_names(others)}." * bool(others),
                "Look at the first layer that departs, below."
                if self.seen.layers or self.seen.trace_files
                else f"Run {RECORD} with --layers to find the layer at which that begins.",
                nodes=self._producers(worst.name),
            )
        else:
            self.agreements.append(
                f"No output is noisier than expected. For the worst, {worst.name!r}, "
                f"{_against_float(worst)}."
            )
        return compared

    def _is_given(self, output: Value) -> bool:
        shapes = {
            run[output.name].shape if output.name in run else None for run in self.seen.outputs
        }
        if None in shapes:
            message = f"The results have no output {output.name!r}."
        elif output.is_fixed and (wrong := shapes - {output.shape}):
            found, wanted = show_shape(wrong.pop()), show_shape(output.shape)
            message = f"Output {output.name!r} has the shape {found}, and not {wanted}."
        else:
            return True
        remedy = "Compile this folder's model with the commands in its README, and record again."
        self._disagree("shape", message, remedy, nodes=self._producers(output.name))
        return False

    def _score(self, compared_otherwise: bool) -> ComparedScore | None:
        folder, seen = self.folder, self.seen
        if not seen.outputs and seen.decoded is None:
            return None
        try:
            wanted = self._predictions(folder.in_float)
            simulated = self._predictions(folder.simulated) if folder.simulated else wanted
            found = self._predictions(None) if seen.decoded is None else seen.decoded
            foreseen, score = (
                agreement(folder.head, wanted, each)[0] for each in (simulated, found)
            )
            kept = share_kept(foreseen, score) if score.higher_is_better else None
        except QoptError as error:
            why = error.message.replace("the first model", "the float model")
            message = f"The score was not compared, since {why}."
            if compared_otherwise:
                seen.notes.append(message)
            else:
                remedy = f"Give {RECORD} other inputs with --data."
                self._disagree("unchecked", message, remedy)
            return None
        # An error that is 0 as foreseen has no share, so its margin is in points.
        worse = kept.value < _LEAST_SHARE_KEPT if kept else score.value > foreseen.value + 1
        surely = kept.high < 100 or kept.value < _NO_CHANCE if kept else score.low > foreseen.high
        told = (
            f"The {score.metric} with the float model is {score.value:.1f}%, and qopt predicted "
            f"{foreseen.value:.1f}%."
        )
        if worse and surely:
            self._disagree(
                "score",
                f"{told} That loses {abs(foreseen.value - score.value):.1f} points.",
                "Check that the tool was given this folder's settings and calibration data. If "
                f"so, {RECORD} with --layers shows where the loss begins.",
            )
        elif worse:
            self._disagree(
                "score",
                f"{told} On {score.inputs:,} inputs that may be chance.",
                f"Run {RECORD} with more --inputs.",
                severity=WARNING,
            )
        else:
            self.agreements.append(told)
        return ComparedScore(
            metric=score.metric,
            score=round(score.value, 2),
            foreseen=round(foreseen.value, 2),
            interval=[round(score.low, 2), round(score.high, 2)],
        )

    def _predictions(self, source: Source | None) -> list[Prediction]:
        """Without a source, from the recorded outputs."""
        feeds = self.seen.feeds
        if source is None:
            feeds = [feed | run for feed, run in zip(feeds, self.seen.outputs, strict=True)]
            source = fed_source(feeds[0].keys())
        predict = self.vendor.predictor(self.folder.taking(source))
        return [prediction for feed in feeds for prediction in predict(feed)]

    def _layers(self) -> list[ComparedTensor]:
        seen = self.seen
        if not seen.feeds or not (seen.layers or seen.trace_files):
            return []
        layers = compare_layers(self.folder, self.results, seen, trace_formats())
        first = next((layer for layer in layers if layer.departs), None)
        if layers and first is None:
            self.agreements.append(
                f"None of the {len(layers):,} saved layers is noisier than expected."
            )
        elif first is not None:
            message = f"{first.name!r} is the first layer that departs: {_against_float(first)}."
            if before := layers[: layers.index(first)]:
                message += f" For {before[-1].name!r} before it, {_against_float(before[-1])}."
            matters = any(
                found.kind in ("outputs", "score") and found.severity == ERROR
                for found in self.disagreements
            )
            self._disagree(
                "layer",
                message,
                "Give this layer 16 bits with --precision. If it still departs, the chip computes "
                "it otherwise than qopt knows: report that with the file of --report."
                if before
                else "Check that the tool prepares the input as the folder's README says.",
                nodes=self._producers(first.name),
                severity=ERROR if matters else WARNING,
            )
        return layers

    def _producers(self, tensor: str) -> list[str]:
        """The node that gives the tensor, and the one before it if that is only its activation."""
        node = self.folder.chip.values()[tensor].producer
        assert node is not None
        earlier = [v.producer for v in variables(node) if v.producer]
        is_function = node.kind in ELEMENTWISE and len(variables(node)) == 1
        return [each.name for each in (*(earlier if is_function else ()), node)]

    def _time(self) -> ComparedTime:
        foreseen, seen = self.folder.foreseen, self.seen
        measured = self.results.about.milliseconds
        time = ComparedTime(
            measured=measured,
            estimated=seen.estimated_milliseconds,
            foreseen=list(foreseen.milliseconds) if foreseen.milliseconds else None,
        )
        if (found := measured or seen.estimated_milliseconds) is None:
            return time
        told = f"{'One input took' if measured else 'The compiler estimates'} {found:.3g} ms"
        has_cpu_nodes = foreseen.off_npu or any(d.kind == "refused" for d in self.disagreements)
        if foreseen.milliseconds is None:
            seen.notes.append(f"{told}. qopt gave no time for this model and SoC.")
        elif measured and has_cpu_nodes:
            seen.notes.append(f"{told}, with the nodes on the CPU, which qopt does not estimate.")
        else:
            low, high = foreseen.milliseconds
            told = f"{told}, and qopt predicted {low:.3g} to {high:.3g} ms."
            if low <= found <= high:
                self.agreements.append(told)
            else:
                remedy = "Trust the vendor's figure: qopt's range misses about one model in ten."
                self._disagree("time", told, remedy, severity=WARNING)
        return time


def _against_float(tensor: ComparedTensor) -> str:
    found = f"its SQNR against the float model is {tensor.sqnr_db:.1f} dB"
    if tensor.foreseen_db is None:
        return found
    return f"{found}, and qopt predicted {tensor.foreseen_db:.1f} dB"
