"""The options of qopt's steps, in frozen groups that the command line and the Python calls fill.

A field is a keyword argument of each public call that takes its group, and has a click option of
the same name. docs/commands.md explains them all.
"""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from numbers import Integral, Real
from typing import Any, TypeVar

from qopt.errors import QoptError, unknown_name

PathLike = str | os.PathLike[str]
Numbers = float | Sequence[float] | str
PerInput = Numbers | Mapping[str, Numbers] | None
Resize = str | Mapping[str, str] | None
Ranges = Mapping[str, Sequence[float]]
# Is told what is being done, how much of it is done, and the total if that is known.
Progress = Callable[[str, int, int | None], None]
# Is given a model as a function from inputs to outputs, and returns its score.
Metric = Callable[[Callable[[Any], dict[str, Any]]], float]
Result = TypeVar("Result")

RECIPE_FORMAT = 1
FITTED, NEAREST = "fitted", "nearest"


def no_progress(what: str, done: int, total: int | None) -> None:
    """For a caller who does not want to be told."""


def listed(given: PathLike | Iterable[PathLike]) -> tuple[str, ...]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return tuple(os.fspath(item) for item in several)


def check_keep(keep: object) -> None:
    if keep is not None and not (isinstance(keep, int | float) and 0 < keep <= 1):
        raise QoptError(f"--keep cannot be {keep!r}", "give a share from 0 to 1, such as 0.97")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A repeated option may be given as one value or as any iterable, and is kept as a tuple."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default == ():
                object.__setattr__(self, field.name, listed(value))
            elif isinstance(field.default, bool) and isinstance(value, str):  # "false" is true
                raise QoptError(f"{field.name} cannot be {value!r}", "give True or False")


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """How an image's pixels become a model's input."""

    mean: PerInput = None
    std: PerInput = None
    swap_rb: bool = False
    resize: Resize = None

    @property
    def normalizes(self) -> bool:
        return self.mean is not None or self.std is not None or self.swap_rb


NO_PREPROCESSING = DataOptions()


@dataclass(frozen=True, kw_only=True)
class RewriteOptions(Options):
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    rules: Sequence[str] = ()
    unshare: Sequence[str] = ()
    verify: bool = True
    fold_preprocessing: bool = False
    nhwc: bool = False
    uint8: bool = False
    float32: bool = False
    int32_inputs: bool = False
    two_bytes: Sequence[str] = ()
    start: Sequence[str] = ()
    end: Sequence[str] = ()
    cut_tail: bool = False
    opset: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.nhwc or self.uint8) and not self.fold_preprocessing:
            raise QoptError(
                "--nhwc and --uint8 change the model's input", "add --fold-preprocessing"
            )
        if self.cut_tail and self.end:
            raise QoptError(
                "--cut-tail and --end both say where to cut", "leave out one of the two"
            )


@dataclass(frozen=True, kw_only=True)
class HeadOptions(Options):
    """What the graph does not tell about the model's task."""

    task: str | None = None
    class_names: PathLike | Sequence[str] | None = None
    anchors: Sequence[Sequence[Sequence[float]]] | None = None


NO_HEAD = HeadOptions()


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    ranges: Ranges | None = None
    effort: str = "fast"
    method: str | None = None
    precision: str | Mapping[str, str] | None = None
    max_16bit: float | None = None
    min_sqnr: float | None = None
    decode_on_npu: bool = False
    keep: float | None = None
    labels: PathLike | Sequence[Any] | None = None
    metric: Metric | None = None
    # What an earlier search chose. Unlike `precision`, equalizing and fitting do not know of it.
    chosen_16bit: Sequence[str] = ()
    chosen_weights: str | None = None

    @property
    def is_chosen(self) -> bool:
        return bool(self.chosen_16bit or self.chosen_weights)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chosen_weights not in (None, FITTED, NEAREST):
            raise unknown_name("kind of weights", str(self.chosen_weights), (FITTED, NEAREST))
        share, sqnr = self.max_16bit, self.min_sqnr
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise QoptError(f"--max-16bit cannot be {share!r}", "give a share from 0 to 1, as 0.2")
        if sqnr is not None and not (isinstance(sqnr, int | float) and math.isfinite(sqnr)):
            raise QoptError(f"--min-sqnr cannot be {sqnr!r}", "give decibels, as 25")
        check_keep(self.keep)
        if self.metric is not None and (self.labels is not None or not callable(self.metric)):
            raise QoptError(
                "the metric must be a function, and takes the place of labels",
                "give either labels, or a function that takes a model and returns its score",
            )
        if self.ranges is not None and not isinstance(self.ranges, Mapping):
            raise QoptError(
                f"the ranges cannot be {self.ranges!r}", "give {input name: (low, high)}"
            )


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """A threshold that is None is the vendor's usual one."""

    deny: Sequence[str] = ()
    nms: bool = True
    score_threshold: float | None = None
    iou_threshold: float | None = None
    max_detections: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, share in (("score", self.score_threshold), ("iou", self.iou_threshold)):
            if share is not None and not (isinstance(share, Real) and 0 <= float(share) <= 1):
                raise QoptError(
                    f"--{name}-threshold cannot be {share!r}", "give a share from 0 to 1, as 0.5"
                )
        most = self.max_detections
        if most is not None and not (isinstance(most, Integral) and int(most) > 0):
            raise QoptError(f"--max-detections cannot be {most!r}", "give a whole number from 1")


def flat_options(call: Callable[..., Result]) -> Callable[..., Result]:
    """Replace each parameter that takes a group of options by that group's fields."""
    signature, groups, flat = inspect.signature(call), {}, list[inspect.Parameter]()
    for name, parameter in signature.parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Options):
            groups[name] = parameter.annotation
            flat += inspect.signature(parameter.annotation).parameters.values()
        else:
            flat.append(parameter)
    names = [parameter.name for parameter in flat]

    @wraps(call)
    def public(*arguments: Any, **keywords: Any) -> Result:
        for keyword in keywords:
            if keyword not in names:
                raise unknown_name(f"option of {call.__name__}", keyword, names)
        if not isinstance(shapes := keywords.get("shapes") or {}, Mapping):
            raise QoptError(f"shapes cannot be {shapes!r}", "give {input name: [1, 3, 224, 224]}")
        for name, group in groups.items():
            given = [field.name for field in fields(group) if field.name in keywords]
            keywords[name] = group(**{key: keywords.pop(key) for key in given})
        return call(*arguments, **keywords)

    vars(public)["__signature__"] = signature.replace(parameters=flat)
    return public
