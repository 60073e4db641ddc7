"""Write an export's folder whole or not at all, and never over anything that qopt did not write.

The manifest lists each file with its checksum. What a vendor's compiler added may have taken
days, and would be stale beside a new model, so such a folder is refused.
"""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from qopt.errors import QoptError
from qopt.files import Chunk, check_takes_files, read_text, staging
from qopt.graph.core import Graph
from qopt.graph.save import save

MANIFEST = "qopt.json"
REWRITTEN, QUANTIZED = "rewritten.onnx", "quantized.onnx"  # what `convert` adds
REFERENCE = "reference/"  # for the models that only qopt reads
VERSION = 1
_DRAFT = ".qopt-"
_LITTER = (_DRAFT, ".DS_Store", "Thumbs.db", "desktop.ini", "__pycache__")
_MOST_MANIFEST_BYTES = 256 << 20
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_BLOCK = 1 << 20
_NEW_FOLDER = "give a new or empty folder"


class Draft:
    """The new folder's files, while they are out of sight."""

    def __init__(self, path: Path, destination: Path) -> None:
        self.path, self.destination = path, destination
        self.facts: dict[str, Any] = {}  # for the manifest

    def file(self, name: str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def text(self, name: str, text: str) -> None:
        self.file(name).write_bytes(text.encode())

    def json(self, name: str, content: Any) -> None:
        self.text(name, as_json(content))

    def model(self, name: str, graph: Graph) -> None:
        with staging() as stage:
            save(graph, self.file(name), stage)

    def listing(self) -> list[str]:
        names = {path.name + "/" * path.is_dir() for path in self.path.iterdir()}
        return sorted(names | {MANIFEST})

    def seal(self) -> None:
        files = {name: _checksum(path) for name, path in _files(self.path)}
        self.json(MANIFEST, {"version": VERSION, **self.facts, "files": files})


def as_json(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _files(folder: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_LITTER):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name, path


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise QoptError(f"{folder} has no {MANIFEST}", "give a folder that `qopt export` wrote")
    try:
        manifest = json.loads(read_text(path, _MOST_MANIFEST_BYTES))
        newer = manifest["version"] > VERSION
        manifest["files"] = dict(manifest["files"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(folder) from None
    if newer:
        raise QoptError(f"a newer qopt wrote {folder}", "upgrade qopt")
    return dict(manifest)


def damaged(folder: Path) -> QoptError:
    return QoptError(f"{folder / MANIFEST} is damaged", "export again, to a new folder")


@contextmanager
def blaming(path: Path, fault: str = "is damaged") -> Iterator[None]:
    """For work with one of the folder's files, which the user may have edited."""
    try:
        yield
    except (*_MALFORMED, msgspec.MsgspecError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        fix = "undo your changes to it, or export again"
        raise QoptError(f"{path} {fault}: {cause}", fix) from None


def check_writable_folder(folder: Path) -> None:
    with _file_errors(folder):
        if folder.is_dir():
            check_takes_files(folder, folder)
        elif folder.exists():
            raise QoptError(f"cannot write the folder {folder}: it is a file", _NEW_FOLDER)
        elif not folder.absolute().parent.is_dir() or folder.is_symlink():
            raise QoptError(f"cannot write {folder}: no folder {folder.parent}", "create it")
        else:
            check_takes_files(folder.absolute().parent, folder)


def check_destination(folder: Path, sources: Iterable[Path] = ()) -> None:
    """Refuse a folder that cannot be written, or whose replacement would lose something."""
    fix = _NEW_FOLDER
    check_writable_folder(folder)
    with _file_errors(folder):
        if not folder.exists():
            return
        for source in sources:
            if source.resolve().is_relative_to(folder.resolve()):
                raise QoptError(f"{source} is read, and lies in the folder to be written", fix)
        own = read_manifest(folder)["files"] if (folder / MANIFEST).exists() else {}
        present = {name: path for name, path in _files(folder) if name != MANIFEST}
        for name in sorted(present.keys() - own.keys()):
            raise QoptError(f"{folder} holds {name}, which qopt did not write", fix)
        for name, path in present.items():
            if path.is_symlink() or not path.is_file() or _checksum(path) != own[name]:
                raise QoptError(f"{path} has been changed since qopt wrote it", fix)


@contextmanager
def _file_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QoptError(
            f"cannot write {folder}: {error.strerror or error}",
            "free some space or choose another folder",
        ) from None


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """An existing folder stays in its place, since it may be a mount or a shell's directory."""
    existed = folder.is_dir()
    work = (folder if existed else folder.absolute().parent) / f"{_DRAFT}{secrets.token_hex(6)}"
    new, old = work / "new", work / "old"
    with _file_errors(folder):
        try:
            new.mkdir(parents=True)
            draft = Draft(new, folder)
            yield draft
            draft.seal()
            check_destination(folder)  # again, as the work may have taken long
            if existed:
                _exchange(folder, new, old)
                shutil.rmtree(old, ignore_errors=True)
            else:
                new.rename(folder)
        finally:
            # Old files that could not be moved back are kept.
            if not (old.exists() and any(old.iterdir())):
                shutil.rmtree(work, ignore_errors=True)


def _exchange(folder: Path, new: Path, old: Path) -> None:
    """All old files leave before a new one comes, and a manifest marks only a whole set."""
    old.mkdir()
    leaving = [path for path in folder.iterdir() if not path.name.startswith(_LITTER)]
    moves = [(p, old / p.name) for p in sorted(leaving, key=lambda p: p.name != MANIFEST)]
    moves += [(p, folder / p.name) for p in sorted(new.iterdir(), key=lambda p: p.name == MANIFEST)]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source) and os.path.lexists(destination):
                destination.rename(source)
        raise


def add_files(folder: Path, files: Mapping[str, Iterable[Chunk]]) -> None:
    """The manifest does not gain them, so that a later export does not delete them."""
    with staging() as stage:
        for name, chunks in files.items():
            stage.write(folder / name, chunks)
