"""One whole export: bring the model to a form that every vendor reads, and have one write it."""

import importlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from qopt.data.feeds import Data, Progress
from qopt.data.preprocessing import PerInput, Resize
from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph, Node
from qopt.graph.dims import show_shape
from qopt.graph.load import Shapes, load
from qopt.graph.metadata import read_metadata, update_metadata
from qopt.graph.runtime import RunError
from qopt.graph.source import ModelLike, open_model
from qopt.quant.widths import FLOAT16
from qopt.rewriter.edits import parsers
from qopt.rewriter.sweep import Sweep
from qopt.rewriter.versions import lower_ir_version, lower_opset
from qopt.rewriter.workspace import Workspace
from qopt.targets.choice import TargetRequest, remember_target
from qopt.targets.target import Target
from qopt.vendors import VENDORS, vendor_of
from qopt.vendors.common import agreement, inputs, text
from qopt.vendors.common.choices import Choices
from qopt.vendors.common.folder import MANIFEST, Draft, check_destination
from qopt.vendors.common.handover import Handover, Written
from qopt.vendors.common.names import rename
from qopt.vendors.common.unquantize import unquantize
from qopt.vendors.reports import Agreement, ExportReport

# 16-bit quantizers raise a model's opset, and no vendor's importer is known to read so high.
_TOP_OPSET, _SAFE_OPSET, _LAST_OPSET_OF_IR_8 = 20, 17, 18
_LEAST_DB = {False: 40, True: 10}  # by whether the given model is quantized
_VENDORS_OPTIONS = {
    "deny": ("ti", "tidl"),
    "weights": ("hailo", "hailo"),
    "no-nms": ("hailo", "hailo"),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    model: ModelLike
    folder: Path
    target: TargetRequest
    shapes: Shapes | None = None
    data: Data | None = None
    mean: PerInput = None
    std: PerInput = None
    swap_rb: bool = False
    resize: Resize = None
    precision: str | Mapping[str, str] | None = None
    tail: ModelLike | None = None
    deny: Sequence[str] = ()
    weights: ModelLike | None = None
    nms: bool = True
    progress: Progress = lambda *_: None


def writer_of(target: Target, request: Request) -> ModuleType:
    """The vendor's `export` module, once it is known to take the request's options."""
    if not (vendor := vendor_of(target)):
        raise QoptError(
            f"the target {target.name} names no vendor, so qopt knows no files to write for it",
            "give its compiler the model of `qopt rewrite` or `qopt quantize`, or set vendor in "
            f"its target.toml to one of {', '.join(VENDORS)}",
        )
    given = {
        "deny": request.deny,
        "weights": request.weights is not None,
        "no-nms": not request.nms,
    }
    for option, (owner, name) in _VENDORS_OPTIONS.items():
        if given[option] and vendor != owner:
            raise QoptError(f"--{option} is for {name}, and the target is {target.name}", "drop it")
    return importlib.import_module(f"qopt.vendors.{vendor}.export")


def takes_float_weights(target: Target) -> bool:
    return vendor_of(target) == _VENDORS_OPTIONS["weights"][0]


class Export:
    def __init__(self, request: Request) -> None:
        self._request, self._sources = request, list[Path]()
        graph = self._load(request.model, request.shapes)
        target = request.target.resolve(graph)
        self._writer = writer_of(target, request)
        require_fixed_inputs(graph)
        made_for = read_metadata(graph.header).get("target")
        choices, notes = unquantize(graph)
        self._was_quantized = choices.is_quantized
        self._codings = dict(choices.codings)
        steps = inputs.preprocessing_steps(
            graph, request.mean, request.std, request.swap_rb, request.resize
        )
        if request.weights is not None:
            graph, choices = _with_weights(graph, choices, self._load(request.weights, None))
        samples = None
        if request.data is not None:
            samples = inputs.Samples(graph, request.data, steps, request.progress)
        pictures = inputs.find_pictures(graph, steps, samples)
        self._probes = (
            samples.first if samples else agreement.random_samples(graph, choices, pictures)
        )
        notes += choices.ask(graph, request.precision)
        if FLOAT16 in (choices.everywhere, *choices.named.values()) and not target.scheme.float16:
            raise QoptError(f"{target.name} does not compute in float16", "use --precision int16")
        tails = self._given_tails(graph, notes)
        self._takes_tail = bool(tails)
        check_destination(request.folder, self._sources + (samples.sources if samples else []))
        _make_readable(graph, target)
        remember_target(graph, target, request.target)
        self.handover = Handover(
            target=target,
            graph=graph,
            choices=choices,
            pictures=pictures,
            samples=samples,
            tails=tails,
            denied=_denied(graph, request.deny),
            nms=request.nms,
            own_weights=request.weights is not None or not self._was_quantized,
            help="`qopt check` says why"
            + ("" if made_for else ", and `qopt rewrite` may mend that"),
            notes=notes,
            warnings=list(inputs.range_warnings(pictures, samples)),
        )
        now = read_metadata(graph.header)["target"]
        if made_for and self._was_quantized and _chip(made_for) != _chip(now):
            self.handover.warnings.append(
                f"the model was quantized for {_chip(made_for)}, not {_chip(now)}"
            )
        _remember_pictures(self.handover)
        self._tensors, self._nodes = rename(graph, tails)

    def _load(self, model: ModelLike, shapes: Shapes | None) -> Graph:
        source = open_model(model)
        self._sources += source.files()
        return load(source, shapes)

    def _given_tails(self, graph: Graph, notes: list[str]) -> list[Graph]:
        """The caller's, or the one that `rewrite` left beside the model."""
        model, given = self._request.model, self._request.tail
        if given is None and isinstance(model, str | os.PathLike):
            beside = Path(model).with_name(f"{Path(model).stem}.tail.onnx")
            if beside.is_file() and not _unfed(graph, tail := self._load(beside, None)):
                notes.append(f"took {beside} as the host's tail")
                return [tail]
        if given is None:
            return []
        for name in _unfed(graph, tail := self._load(given, None)):
            raise QoptError(
                f"the tail takes {name!r}, which the model does not give",
                "give the tail that `qopt rewrite` cut off this model",
            )
        return [tail]

    def write(self, draft: Draft) -> tuple[ExportReport, dict[str, object]]:
        """Returns the report, and the facts for the manifest."""
        handover, samples = self.handover, self.handover.samples
        written: Written = self._writer.write(handover, draft)
        tails = {f"tail{i + 1 if i else ''}.onnx": tail for i, tail in enumerate(handover.tails)}
        for name, tail in tails.items():
            draft.model(name, tail)
        own_tails = list(tails)[: len(tails) - self._takes_tail]
        agreed = self._agreement(
            [draft.path / name for name in written.float_models + own_tails], written
        )
        denied = {node.label for nodes in handover.denied.values() for node in nodes}
        refused = [node for node in written.check.cpu_nodes if node.name not in denied]
        self._remark(len(refused), written.check.obstacles)
        own = {value.name for value in handover.graph.inputs}
        page = text.readme(
            handover.target.vendor,
            target=handover.target,
            form=written.form,
            commands=written.commands,
            quantized=self._was_quantized,
            calibration=samples.written if samples else 0,
            tails=tails,
            tails_read_inputs=any(v.name in own for tail in tails.values() for v in tail.inputs),
            notes=handover.notes,
            warnings=handover.warnings,
            **written.readme,
        )
        draft.text("README.md", page)
        report = ExportReport(
            ok=not refused and not written.check.obstacles,
            folder=str(self._request.folder),
            files=draft.listing(),
            form=written.form,
            calibration_inputs=samples.written if samples else 0,
            renamed=self._tensors,
            commands=written.commands,
            agreement=agreed,
            check=written.check,
            notes=handover.notes,
            warnings=handover.warnings,
        )
        renamed = {"tensors": self._tensors, "nodes": self._nodes}
        return report, {"vendor": handover.target.vendor, "renamed": renamed, "plan": written.plan}

    def _remark(self, refused: int, obstacles: list[str]) -> None:
        handover, samples = self.handover, self.handover.samples
        handover.warnings += obstacles
        if refused:
            handover.warnings.append(
                f"{refused:,} of the model's nodes are off the NPU; {handover.help}"
            )
        if handover.is_trial:
            handover.warnings.append("this is only a trial: --range stood in for some of the data")
        if self._tensors or self._nodes:
            handover.notes.append(
                f"{len(self._tensors) + len(self._nodes):,} names were unfit for the vendor's "
                f"files and were changed; {MANIFEST} maps them"
            )
        if samples:
            handover.notes += samples.feeds.notes
            if 0 < samples.written < max(samples.seen, samples.feeds.count or 0):
                how = "spread evenly over the data" if samples.feeds.count else "the first ones"
                handover.notes.append(f"{samples.written:,} inputs are enough here: {how}")

    def _agreement(self, files: list[Path], written: Written) -> Agreement | None:
        handover, real = self.handover, self.handover.samples is not None
        whose = f"the first {len(self._probes)} of your inputs" if real else "one random input"
        codings = {self._tensors.get(v.name, v.name): c for v, c in self._codings.items()}
        try:
            found = agreement.compare(
                self._request.model,
                files,
                self._probes,
                written.feed,
                self._tensors,
                codings,
                whose,
            )
        except RunError as error:
            handover.warnings.append(f"the folder's models were not compared with yours: {error}")
            return None
        # On noise a quantized model may be far from its float form, and all be well.
        telling = real or not self._was_quantized
        if telling and found.sqnr_db is not None and found.sqnr_db < _LEAST_DB[self._was_quantized]:
            why = (
                "; `qopt analyze` shows whether quantization loses that much" * self._was_quantized
            )
            handover.warnings.append(
                f"the exported model agrees with the given one to only {found.sqnr_db} dB{why}"
            )
        return found


def require_fixed_inputs(graph: Graph) -> None:
    for value in graph.inputs:
        if not value.is_fixed and value.name not in graph.defaults:
            raise QoptError(
                f"input {value.name!r} has shape {show_shape(value.shape)}, which is not fixed",
                f"pin it with --shape {value.name}=SIZES",
            )


def _with_weights(quantized: Graph, choices: Choices, plain: Graph) -> tuple[Graph, Choices]:
    """The float graph, with the widths that the quantized one has for its tensors."""
    fix = "give the float model that `qopt rewrite` wrote and `qopt quantize` then read"
    if unquantize(plain)[0].is_quantized or not choices.is_quantized:
        raise QoptError("--weights takes a float model, to go with a quantized MODEL", fix)
    ports = [[(v.name, v.shape) for v in (*g.inputs, *g.outputs)] for g in (quantized, plain)]
    values, wide = plain.values(), [value for value in choices.codings if choices.is_wide(value)]
    # Quantizing may add a few tensors, whose neighbours then carry their width.
    shared = sum(value.name in values for value in choices.codings)
    if ports[0] != ports[1] or 2 * shared <= len(choices.codings):
        raise QoptError("the model of --weights has other tensors than the quantized one", fix)
    return plain, Choices(
        named={
            values[value.name]: choices.precision(value) for value in wide if value.name in values
        }
    )


def _unfed(graph: Graph, tail: Graph) -> list[str]:
    at_hand = {value.name for value in (*graph.inputs, *graph.outputs)} | tail.defaults.keys()
    return [value.name for value in tail.inputs if value.name not in at_hand]


def _chip(remembered: Mapping[str, object]) -> str:
    return " ".join(str(remembered[key]) for key in ("name", "sdk", "soc") if remembered.get(key))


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
    known = read_metadata(handover.graph.header).get("preprocessing", {})
    for value, picture in handover.pictures.items():
        if not picture.folded:
            step = picture.step
            known[value.name] = {"folded": False, **step.to_dict(), "resize": str(step.fit)}
    update_metadata(handover.graph.header, preprocessing=known)
