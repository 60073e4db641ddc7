"""`rewrite` and `verify`."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx

from qopt.data.feeds import Data
from qopt.errors import QoptError
from qopt.files import refuse_to_lose, refuse_to_replace, staging
from qopt.graph.load import Shapes
from qopt.graph.replacing import replace_model
from qopt.graph.save import to_model
from qopt.graph.source import ModelLike
from qopt.graph.tails import tail_path
from qopt.options import DataOptions, PathLike, RewriteOptions, flat_options
from qopt.reports import VerifyReport
from qopt.rewriter.comparing import verify_pair
from qopt.rewriter.rewriting import Rewriting, no_collections, rewrite_graph
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest
from qopt.vendors.vendor import vendor_of


class RewriteResult:
    """What `rewrite` gives. `save` writes the models without building `model` or `tail`."""

    def __init__(self, rewriting: Rewriting, model_file: list[Path], read: list[Path]) -> None:
        self._graph, self._tail, self._loss = rewriting.graph, rewriting.tail, rewriting.loss
        self._model_file, self._sources = model_file, read[len(model_file) :]
        self.report = rewriting.report

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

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


@flat_options
def rewrite(
    model: ModelLike,
    target: PathLike | None = None,
    *,
    sdk: str | None = None,
    soc: str | None = None,
    shapes: Shapes | None = None,
    data: Data | None = None,
    pixels: DataOptions,
    options: RewriteOptions,
) -> RewriteResult:
    """Rewrite the model until the target takes as much as it can. `model` is left untouched."""
    with no_collections():
        given = GivenModel(model, TargetRequest(target, sdk, soc), shapes)
        rewriting = rewrite_graph(given, options, pixels, data)
        if vendor := vendor_of(given.target, {}):
            after = vendor.review(rewriting.report.after, rewriting.graph, None, False)
            rewriting = replace(rewriting, report=replace(rewriting.report, after=after))
        return RewriteResult(rewriting, given.files[:1], given.files_read(data, options.rules))


@flat_options
def verify(
    a: ModelLike,
    b: ModelLike,
    *,
    shapes: Shapes | None = None,
    data: Data | None = None,
    pixels: DataOptions,
) -> VerifyReport:
    """Say whether `b` gives the results of `a` in onnxruntime."""
    return verify_pair(a, b, shapes, data, pixels)
