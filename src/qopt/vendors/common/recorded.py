"""An exported folder, opened to be set beside a results file.

The chip's tensors have three sources: the float model, qopt's simulator, and the results. The rest
of the model and its decoding are the same for all three, so only the chip's part can differ.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property, partial
from pathlib import Path

import msgspec

from qopt.errors import QoptError
from qopt.graph.extract import extract
from qopt.vendors.common.exported import ExportedFolder, Runner, Source, float_runner, run_after
from qopt.vendors.common.folder import damaged, read_manifest
from qopt.vendors.common.inputs import input_taken_two_ways
from qopt.vendors.common.recorder import model_checksums
from qopt.vendors.common.results import RECORD


class Foreseen(msgspec.Struct):
    """What an export expects of the vendor's tool. It is kept in the manifest."""

    target: str
    sdk: str
    soc: str
    model: str  # the file with the chip's part, in float
    quantized: str | None  # a QDQ model that holds that part
    off_npu: list[str]
    subgraphs: int
    milliseconds: tuple[float, float] | None


class RecordedFolder(ExportedFolder):
    def __init__(self, path: Path) -> None:
        manifest = read_manifest(path)
        if "foreseen" not in manifest:
            raise QoptError(
                f"{path} has no {RECORD} and no record of what qopt predicted, since an earlier "
                "qopt wrote it, or its vendor has no such script",
                f"export the model again to a new folder, compile that, and run its {RECORD}",
            )
        try:
            self.foreseen = msgspec.convert(manifest["foreseen"], Foreseen)
        except msgspec.ValidationError:
            raise damaged(path) from None
        super().__init__(path)
        self.checksums = model_checksums(manifest["files"])
        self.chip = self.graph(self.foreseen.model)
        self._source = self.in_float

    @cached_property
    def in_float(self) -> Source:
        values = self.chip.values()

        def runner(names: Sequence[str]) -> Runner:
            return float_runner(extract(self.chip, [], [values[name] for name in names]))

        return Source({name for name, value in values.items() if value.const is None}, runner)

    @property
    def _quantized_file(self) -> str | None:
        return self.foreseen.quantized

    @cached_property
    def simulated(self) -> Source | None:
        """None if qopt did not quantize the model."""
        if self.in_integers is None:
            return None
        known = self._simulator(self.chip.inputs)
        return Source(self.in_float.names, partial(run_after, known, self.chip))

    def taking(self, source: Source) -> "RecordedFolder":
        """The same folder, whose runners take the chip's feeds, and its tensors from `source`."""
        other = copy(self)
        other._source, other.head = source, self.head
        return other

    def runner(self, names: Sequence[str]) -> Runner:
        if name := input_taken_two_ways(self._parts):
            raise QoptError(f"the chip takes {name!r} as pixels, and the host's tail does not")
        # What the chip did not give must not be made up in float, and then pass for its result.
        return run_after(self._source, self._float, names, never=self.in_float.names)
