"""The public calls. Each command of the `qopt` program is one of them, with the same options."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx

from qopt.data.feeds import Data
from qopt.data.preprocessing import PerInput
from qopt.errors import QoptError
from qopt.files import refuse_to_lose, refuse_to_replace, staging
from qopt.graph.core import Graph
from qopt.graph.load import Shapes, load
from qopt.graph.replacing import replace_model
from qopt.graph.save import to_model
from qopt.graph.source import ModelLike, open_model
from qopt.graph.tails import tail_path
from qopt.reports import (
    CheckReport,
    ExampleResult,
    RewriteReport,
    RuleInfo,
    TargetInfo,
    VerifyReport,
)
from qopt.rewriter.edits.chip_part import needed_cut
from qopt.rewriter.engine import Engine
from qopt.rewriter.job import Job, Request, no_collections
from qopt.rewriter.passes import PASSES
from qopt.rewriter.selection import available_rules, select
from qopt.rewriter.selftest import run_examples
from qopt.rewriter.verify.pair import verify_pair
from qopt.rulelang.examples import prose
from qopt.rulelang.library import user_rules
from qopt.rulelang.rule import TARGET_KINDS
from qopt.sources import data_files, rule_files
from qopt.targets.choice import TargetRequest
from qopt.targets.judge import Judge
from qopt.targets.survey import survey
from qopt.targets.target import load_target, shipped_targets
from qopt.vendors import ask_compiler, name_layers

PathLike = str | os.PathLike[str]


def check(
    model: ModelLike,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    compiler: bool = False,
    har: PathLike | None = None,
) -> CheckReport:
    """Say which nodes of the model, as it is, the target would leave off the NPU, and why."""
    with no_collections():
        graph = load(open_model(model), shapes)
        chosen = TargetRequest(target, sdk, soc).resolve(graph)
        report = name_layers(survey(Judge(graph, chosen)), graph, chosen, har)
        if compiler:
            report = ask_compiler(report, graph, chosen)
        if report.cpu_nodes and not chosen.cpu_fallback:
            # Parsers fold shape computations, which would otherwise reach across every cut.
            Engine(graph, chosen, select(chosen, available_rules(chosen, ()), (), ())).fold()
            report = replace(report, cut=needed_cut(graph, chosen))
        return report


class RewriteResult:
    """What `rewrite` gives. `save` writes the models without building `model` or `tail`."""

    def __init__(
        self,
        graph: Graph,
        tail: Graph | None,
        report: RewriteReport,
        sources: list[Path],
        model_file: list[Path],
        loss: str | None,
    ) -> None:
        self._graph = graph
        self._sources, self._model_file, self._loss = sources, model_file, loss
        self._tail = tail
        self.report = report

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_model(self._graph)

    @cached_property
    def tail(self) -> onnx.ModelProto | None:
        """What `end` or `cut_tail` cut off, for the host to run on the model's outputs."""
        return None if self._tail is None else to_model(self._tail)

    def save(self, path: PathLike, tail: PathLike | None = None) -> list[Path]:
        """Write the model as it was verified, and any tail (by default as NAME.tail.onnx)."""
        files = {Path(path): self._graph}
        read = [*self._model_file, *self._sources]
        refuse_to_replace(Path(path), self._sources)
        if self._loss is not None:
            refuse_to_lose(Path(path), self._model_file, self._loss)
        if self._tail is not None:
            beside = Path(tail) if tail else tail_path(Path(path))
            if beside.resolve() == Path(path).resolve():
                raise QoptError(
                    "the model and its tail would be one file", "give the tail another name"
                )
            refuse_to_replace(beside, read)
            files[beside] = self._tail
        with no_collections(), staging() as stage:
            for file, graph in files.items():
                replace_model(graph, file, stage, read)
        return list(files)


def rewrite(
    model: ModelLike,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    enable: str | Iterable[str] = (),
    disable: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    unshare: str | Iterable[str] = (),
    verify: bool = True,
    data: Data | None = None,
    mean: PerInput = None,
    std: PerInput = None,
    swap_rb: bool = False,
    fold_preprocessing: bool = False,
    nhwc: bool = False,
    uint8: bool = False,
    float32: bool = False,
    int32_inputs: bool = False,
    two_bytes: str | Iterable[str] = (),
    start: str | Iterable[str] = (),
    end: str | Iterable[str] = (),
    cut_tail: bool = False,
) -> RewriteResult:
    """Rewrite the model until the target takes as much as it can. `model` is left untouched."""
    start, end, rules = _listed(start), _listed(end), _listed(rules)
    if (nhwc or uint8) and not fold_preprocessing:
        raise QoptError("--nhwc and --uint8 change the model's input", "add --fold-preprocessing")
    if cut_tail and end:
        raise QoptError("--cut-tail and --end both say where to cut", "leave out one of the two")
    request = Request(
        model=model,
        target=TargetRequest(target, sdk, soc),
        shapes=shapes,
        rules=user_rules(rules),
        enable=_listed(enable),
        disable=_listed(disable),
        unshare=_listed(unshare),
        verify=verify,
        # A run that drops a rule goes through the data again.
        data=list(data) if isinstance(data, Iterator) else data,
        mean=mean,
        std=std,
        swap_rb=swap_rb,
        fold_preprocessing=fold_preprocessing,
        nhwc=nhwc,
        uint8=uint8,
        float32=float32,
        int32_inputs=int32_inputs,
        two_bytes=_listed(two_bytes),
        start=start,
        end=end,
        cut_tail=cut_tail,
    )
    with no_collections():
        job = Job(request)
        graph, tail, report = job.run()
        after = name_layers(report.after, graph, job.target, None)
        sources = job.sources[1:] + data_files(request.data, job.input_names)
        sources += rule_files(rules, job.target.folder)
        report = replace(report, after=after)
        return RewriteResult(graph, tail, report, sources, job.sources[:1], job.loss)


def verify(
    a: ModelLike,
    b: ModelLike,
    *,
    shapes: Shapes | None = None,
    data: Data | None = None,
    mean: PerInput = None,
    std: PerInput = None,
    swap_rb: bool = False,
) -> VerifyReport:
    """Say whether `b` gives the results of `a` in onnxruntime."""
    return verify_pair(a, b, shapes, data, mean, std, swap_rb)


def list_rules(
    target: PathLike | None = None, *, rules: PathLike | Iterable[PathLike] = ()
) -> list[RuleInfo]:
    """The rules and passes that `enable` and `disable` can name, then those of the target."""
    chosen = None if target is None else load_target(target)
    found = list(available_rules(chosen, user_rules(_listed(rules))).values())
    judging = [rule for rule in (chosen.rules if chosen else ()) if rule.kind in TARGET_KINDS]
    described = [
        RuleInfo(
            name=r.name,
            kind=r.kind,
            summary=r.summary,
            doc=prose(r),
            file=r.path,
            line=r.line,
            text=r.text,
        )
        for r in found + judging
    ]
    passes = [
        RuleInfo(
            name=name,
            kind="pass" if always else "optional pass",
            summary=summary,
            doc=summary,
            file=None,
            line=None,
            text=None,
        )
        for name, (always, summary) in PASSES.items()
    ]
    return described[: len(found)] + passes + described[len(found) :]


def check_rules(path: PathLike | None = None) -> list[ExampleResult]:
    """Run the examples of a rule file, a folder or a target; by default all that qopt ships."""
    return list(run_examples(path))


def list_targets() -> list[TargetInfo]:
    return [
        TargetInfo(
            name=target.name,
            description=target.description,
            basis=target.basis,
            default_sdk=target.sdk,
            default_soc=target.soc,
            sdks=list(target.sdks),
            socs=list(target.socs),
        )
        for target in map(load_target, shipped_targets())
    ]


def _listed(given: PathLike | Iterable[PathLike]) -> list[str]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(item) for item in several]
