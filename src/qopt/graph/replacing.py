"""Save a model in a user's folder, and take away what qopt wrote for the model that it replaces."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from qopt.files import Staging, is_among
from qopt.graph.core import Graph
from qopt.graph.save import data_files_beside, save
from qopt.graph.tails import is_stale_tail, tail_path


def replace_model(graph: Graph, path: Path, stage: Staging, sources: Sequence[Path]) -> None:
    """`sources` are the files that were read. They stay, unless the model replaces itself."""
    save(graph, path, stage)
    _remove_data_files(path, stage, () if is_among(path, sources) else sources)
    tail = tail_path(path)
    # The tail of net.onnx is not that of net.bak, though their default names are the same.
    if path.suffix.lower() != ".onnx" or stage.writes(tail) or is_among(tail, sources):
        return
    if is_stale_tail(tail, graph):
        stage.remove(tail)
        _remove_data_files(tail, stage, sources)


def _remove_data_files(model: Path, stage: Staging, kept: Sequence[Path]) -> None:
    for file in data_files_beside(model):
        if not (stage.writes(file) or is_among(file, kept) or _is_shared(file, model)):
            stage.remove(file)


def _is_shared(data: Path, model: Path) -> bool:
    """A copy of the old model, under any name, still needs the old data file."""
    others = (f for f in data.parent.iterdir() if f.name != model.name and f.suffix != ".data")
    return any(_mentions(file, data.name) for file in others if file.is_file())


def _mentions(file: Path, name: str) -> bool:
    try:
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as m:
            return m.find(os.fsencode(name)) >= 0
    except ValueError:  # it is empty
        return False
    except OSError:
        return True
