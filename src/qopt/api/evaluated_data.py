"""Prepare the same data for each of the models that `evaluate` compares.

The flags come first, then what a model remembers, and then what another one does, and last what
its exporter stored. A float model remembers nothing, and its score would mean nothing on other
pixels than its QDQ file gets.
"""

from collections.abc import Sequence
from dataclasses import replace

from qopt.api.defaults import completed
from qopt.api.edited_inputs import as_two_bytes, in_whole_pixels
from qopt.api.evaluated_models import OpenedModel
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import Fit, Preprocessing, preprocessing_for
from qopt.errors import QoptError
from qopt.options import DataOptions


def take_exported_preprocessing(
    models: Sequence[OpenedModel], data: Data, pixels: DataOptions
) -> None:
    """It counts as remembered, for an input of which no model remembers anything."""
    if any(model.is_folder for model in models):  # which knows its pixels, even raw ones
        return
    known = {name for model in models for name in model.remembered}
    for model in models:
        if model.graph is None or any(value.name in known for value in model.inputs):
            continue
        told = completed(model.graph, model.path, data, pixels)
        if told.pixels != pixels:
            steps = preprocessing_for(model.inputs, told.pixels)
            model.remembered.update({name: step.record for name, step in steps.items()})
        model.notes += told.notes


def dataset_for(
    model: OpenedModel, models: Sequence[OpenedModel], data: Data, pixels: DataOptions
) -> Dataset:
    inputs = in_whole_pixels(model.inputs, model.info.two_bytes)
    told, steps = preprocessing_for(inputs, pixels), {}
    for name in (value.name for value in inputs):
        knowing = [one for one in (model, *models) if name in one.remembered]
        normalized = told.get(name) if pixels.normalizes else None
        step = _normalization(model, name, normalized, knowing)
        resized = pixels.resize is not None and name in told
        if resized and (isinstance(pixels.resize, str) or name in (pixels.resize or ())):
            step = replace(step, fit=told[name].fit)
        else:
            step = replace(step, fit=_remembered_fit(model, name, knowing))
        if name in told or step != Preprocessing() or step.folded_std:
            steps[name] = step
    dataset = Dataset(data, inputs, steps, one_by_one=True)
    return as_two_bytes(dataset, [v for v in model.inputs if v.name in model.info.two_bytes])


def _normalization(
    model: OpenedModel, name: str, told: Preprocessing | None, knowing: Sequence[OpenedModel]
) -> Preprocessing:
    known = [Preprocessing.of(one.remembered[name]) for one in knowing]
    if name in model.built_in:
        if told and not (name in model.remembered and _numbers(told) == _numbers(known[0])):
            raise QoptError(
                f"input {name!r} has other preprocessing built in, and would get it twice",
                "leave out --mean, --std and --swap-rb",
            )
        return model.built_in[name]
    if told or not known:
        return told or Preprocessing()
    if knowing[0] is not model:
        if any(_numbers(step) != _numbers(known[0]) for step in known):
            raise QoptError(
                f"{model.label} does not remember its preprocessing, and the others differ in it",
                "evaluate it with one of them at a time",
            )
        if _numbers(known[0]) != _numbers(Preprocessing()):
            _note_loan(model, knowing[0])
    return known[0]


def _remembered_fit(model: OpenedModel, name: str, knowing: Sequence[OpenedModel]) -> Fit:
    for one in knowing:
        if resize := one.remembered[name].resize:
            fit = Fit.parse(resize)
            if one is not model and fit != Fit():
                _note_loan(model, one)
            return fit
    return Fit()


def _note_loan(model: OpenedModel, lender: OpenedModel) -> None:
    model.notes.append(f"{model.label} gets the preprocessing that {lender.label} remembers")


def _numbers(step: Preprocessing) -> tuple[object, ...]:
    """One number stands for every channel."""
    return (*(n[:1] if len(set(n)) == 1 else n for n in (step.mean, step.std)), step.swap_rb)


def check_arrays(models: Sequence[OpenedModel], datasets: Sequence[Dataset]) -> None:
    """Only images can be prepared in another way for each model."""
    for model, dataset in zip(models, datasets, strict=True):
        next(iter(dataset))  # what an iterable holds is known only once it is read
        for name in _taking_pixels(model) - set(dataset.prepared):
            for other in (other for other in models if name not in _taking_pixels(other)):
                raise QoptError(
                    f"{model.label} has its preprocessing folded in and {other.label} has not, "
                    "so the same arrays cannot suit both",
                    f"give images for {name!r}",
                )


def _taking_pixels(model: OpenedModel) -> set[str]:
    return {name for name, record in model.remembered.items() if record.folded}
