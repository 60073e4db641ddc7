"""Calibration inputs: streamed once in full, and after that as an even sample."""

import heapq
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat

import numpy as np

from qopt.data.feeds import Data, Feeds
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Graph, Value
from qopt.graph.dims import show_shape
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype
from qopt.qgraph.runner import Tensors

Spans = Mapping[str, Sequence[float]]
KEPT_BYTES = 128 << 20  # of data that can be read only once
_WITHOUT_DATA = 16
_LARGEST_END = 1e15
_GOLDEN = (math.sqrt(5) - 1) / 2


def _rank(index: int) -> float:
    """The inputs of lowest rank are spread evenly over the data, however that is sorted."""
    return index * _GOLDEN % 1


class Inputs:
    """`spans` stand in for the inputs that have no data. `keeps` inputs of an iterator are kept."""

    def __init__(
        self,
        graph: Graph,
        data: Data | None,
        steps: Mapping[str, Preprocessing],
        spans: Spans,
        keeps: int,
    ) -> None:
        fed = {value.name: value for value in graph.inputs if value.name not in graph.defaults}
        for name in spans.keys() - fed.keys():
            raise unknown_name("input", name, fed)
        self.spans = {fed[name]: _checked(fed[name], span) for name, span in spans.items()}
        rest = [value for name, value in fed.items() if name not in spans]
        if data is None and rest:
            raise QoptError(f"there is no data for input {rest[0].name!r}", "add --data PATH")
        for name in spans.keys() & data.keys() if isinstance(data, Mapping) else ():
            raise QoptError(f"input {name!r} has both data and a range", "leave out one of the two")
        if data is not None and not rest:
            raise QoptError(
                "every input has a range, so none takes the data", "leave out one of the two"
            )
        self.feeds = None if data is None else Feeds(data, rest, (), steps, one_by_one=True)
        self.expected = self.feeds.count if self.feeds else _WITHOUT_DATA
        self.count = self.seen = 0  # of those that can be read again, and of all
        self.varies = dict.fromkeys(fed, False)
        self._keeps = keeps if isinstance(data, Iterator) else None
        self._kept: list[tuple[float, Tensors]] = []

    def _all(self) -> Iterator[Tensors]:
        for index, feed in enumerate(self.feeds or repeat({}, _WITHOUT_DATA)):
            random = np.random.default_rng(index)
            yield feed | {
                value.name: _drawn(value, *span, random) for value, span in self.spans.items()
            }

    def stream(self) -> Iterator[Tensors]:
        first: dict[str, int] = {}
        for self.seen, feed in enumerate(self._all(), 1):  # noqa: B020
            arrays = {
                name: a
                for name, a in feed.items()
                if isinstance(a, np.ndarray) and a.dtype != object
            }
            for name in (name for name in arrays if not self.varies[name]):
                checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data)
                self.varies[name] = first.setdefault(name, checksum) != checksum
            if self._keeps is not None:
                heapq.heappush(self._kept, (-_rank(self.seen - 1), feed))
                room = KEPT_BYTES // max(sum(array.nbytes for array in arrays.values()), 1)
                while len(self._kept) > min(max(room, 2), self._keeps):
                    heapq.heappop(self._kept)
            self.count = self.seen if self._keeps is None else len(self._kept)
            yield feed
        if not self.seen:
            raise QoptError("the data hold no inputs", "give at least one")

    def sample(self, start: int, stop: int) -> Iterator[Tensors]:
        """The inputs from the `start`-th to before the `stop`-th by rank, in the data's order."""
        ranked = heapq.nsmallest(stop, range(self.seen), key=_rank)[start:]
        if self._keeps is not None:
            kept = {-rank: feed for rank, feed in self._kept}
            yield from (kept[_rank(index)] for index in sorted(ranked) if _rank(index) in kept)
            return
        wanted = set(ranked)
        for index, feed in enumerate(self._all() if wanted else ()):
            if index in wanted:
                yield feed
            if index == max(wanted):
                return


def _checked(value: Value, span: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, span)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise QoptError(
            f"the range of {value.name!r} cannot be {span!r}",
            "write it as NAME=LO:HI, with LO below HI",
        )
    if max(-low, high) > _LARGEST_END:
        raise QoptError(
            f"the range {low:g}:{high:g} of {value.name!r} is too large: products of such values "
            "overflow float32",
            f"give finite ends within {_LARGEST_END:g} of 0",
        )
    if not value.is_fixed or not is_plain(value.dtype):
        raise QoptError(
            f"a range cannot stand in for {value.name!r}, which is "
            f"{dtype_name(value.dtype)}{show_shape(value.shape)}",
            "pin its shape with --shape, or give it data",
        )
    dtype = numpy_dtype(value.dtype)
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max:
        raise QoptError(
            f"the range {low:g}:{high:g} does not fit the {dtype} of {value.name!r}", "narrow it"
        )
    return low, high


def _drawn(value: Value, low: float, high: float, random: np.random.Generator) -> Array:
    array = np.asarray(random.uniform(low, high, value.shape))
    array.flat[:1], array.flat[-1:] = low, high
    dtype = numpy_dtype(value.dtype)
    return np.asarray(array if dtype.kind == "f" else np.rint(array), dtype)
