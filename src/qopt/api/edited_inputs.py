"""Feed a rewritten model from data that are for the given model's inputs."""

from collections.abc import Mapping, Sequence

from qopt.data.dataset import Dataset
from qopt.data.feeds import Data, Feed
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph, Value
from qopt.graph.extract import extract
from qopt.graph.info import TwoBytesRecord
from qopt.graph.protos import numpy_dtype
from qopt.graph.runtime import RunError
from qopt.options import Ranges
from qopt.qgraph.runner import Step
from qopt.rewriter.edits.two_bytes import before_two_bytes


def dataset_after_edits(
    original: Graph,
    edited: Graph,
    data: Data | None,
    steps: Mapping[str, Preprocessing],
    ranges: Ranges,
) -> Dataset:
    """`data` and `steps` are for the original's inputs, and `ranges` for the edited model's."""
    before, now = (
        {v.name: v for v in graph.inputs if v.name not in graph.defaults}
        for graph in (original, edited)
    )
    folded = edited.info.folded
    halved = edited.info.two_bytes.keys() - original.info.two_bytes.keys() - ranges.keys()
    inner = [name for name in now if name not in before and name not in ranges]
    if inner and (folded or halved or not original.values().keys() >= {*inner}):
        raise QoptError(
            "convert cannot compute the data for this --start",
            "run `qopt rewrite` first, and convert its result with data for its own inputs",
        )
    left = {
        name: Preprocessing(fit=step.fit, folded_std=folded[name].std if name in folded else ())
        if name in (*folded, *halved)
        else step
        for name, step in steps.items()
    }
    read = {name: value for name, value in now.items() if name not in inner}
    read = (before if inner else {}) | read | {name: before[name] for name in halved}
    inputs = list((now if data is None else read).values())
    dataset = Dataset(data, inputs, left, ranges=ranges, one_by_one=True)
    front = extract(original, [], [original.values()[name] for name in inner])
    run_front = Step(front, front.ordered(), front.outputs)
    types = {value.name: numpy_dtype(value.dtype) for value in front.inputs}

    def edit(feed: Feed) -> Feed:
        try:
            found = run_front(
                {name: feed[name].astype(types[name]) for name in types.keys() & feed}
            )
        except RunError as error:
            raise QoptError(f"the model does not run on the data: {error}", "check them") from None
        found |= {name: _as_bytes(feed[name], now[name]) for name in halved}
        found = {name: a.astype(numpy_dtype(now[name].dtype)) for name, a in found.items()}
        return {name: (feed | found)[name] for name in now}

    return dataset.map(edit, replaces=halved | (before.keys() - now.keys()))


def in_whole_pixels(inputs: Sequence[Value], records: Mapping[str, TwoBytesRecord]) -> list[Value]:
    """The inputs as they were before any `--two-bytes`."""
    return [before_two_bytes(v, records[v.name]) if v.name in records else v for v in inputs]


def as_two_bytes(dataset: Dataset, halved: Sequence[Value]) -> Dataset:
    """From data for `in_whole_pixels` to data for these inputs."""
    return dataset.map(lambda feed: feed | {v.name: _as_bytes(feed[v.name], v) for v in halved})


def _as_bytes(array: Array, value: Value) -> Array:
    words = array.clip(0, 65535).astype("<u2")
    if (words != array).any():
        raise QoptError(
            f"--two-bytes needs whole numbers of 0 to 65,535, and {value.name!r} gets others",
            "give the frames as the sensor does, with --fold-preprocessing for any scaling",
        )
    return words.reshape(-1).view("uint8").reshape(value.shape)
