"""Read text as people save it, and write files so that a failure loses nothing."""

import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from qopt.errors import QoptError

Chunk = bytes | memoryview

LFS_POINTER = b"version https://git-lfs"
MAX_TEXT_BYTES = 4 << 20
# Other encodings would be guesses, and a wrong guess changes a name without a word.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]

MODEL, ARCHIVE, PAGE = "a model", "an .npz file", "a web page"
_KINDS = {
    MODEL: ((".onnx",), b"\x08"),  # the tag of its first field
    ARCHIVE: ((".npz",), b"pk"),
    PAGE: ((".html", ".htm"), b"<!doctype html"),
}
_CHECKPOINTS = (".pt", ".pth", ".keras")  # which begin as an .npz file does


def refuse_lfs_pointer(path: Path) -> None:
    """For a file that could not be read as what it should be."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise QoptError(f"{path} is a Git LFS pointer", "fetch the file with `git lfs pull`")


def read_text(path: Path, most: int = MAX_TEXT_BYTES) -> str:
    """A text file in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark."""
    import charset_normalizer  # `--help` reads no text, and need not wait for it

    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the path") from None
    if len(data) > most:
        raise QoptError(f"{path} is larger than {most >> 20} MB", "check the path, or split it")
    if data.startswith(LFS_POINTER):
        refuse_lfs_pointer(path)
    # Whatever decodes is text, however unlike prose it looks.
    decoded = charset_normalizer.from_bytes(
        data, steps=1, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise QoptError(f"{path} is not UTF-8 text", "save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: Path) -> None:
    """Refuse a hopeless destination before any long work is done for it."""
    _check_file_name(path)
    check_takes_files(Path(os.path.realpath(path)).parent, path)


def check_takes_files(folder: Path, destination: Path) -> None:
    """Only a trial tells: permission bits know nothing of mounts, quotas and access lists."""
    try:
        tempfile.TemporaryFile(dir=folder, prefix=".qopt-").close()
    except OSError as error:
        raise QoptError(
            f"cannot write {destination}: {error.strerror}", "choose a folder that you may write to"
        ) from None


def _check_file_name(path: Path) -> None:
    if path.is_dir():
        raise QoptError(f"cannot write {path}: it is a folder", "give a file name")
    if path.exists() and not path.is_file():
        raise QoptError(f"cannot write {path}: it is not a regular file", "give a file name")
    if not path.parent.is_dir():
        raise QoptError(f"cannot write {path}: no folder {path.parent}", "create the folder first")


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether one of the others is this very file, by whatever link or spelling."""
    return path.exists() and any(os.path.exists(o) and path.samefile(o) for o in others)


def refuse_to_replace(path: Path, inputs: Iterable[Path]) -> None:
    if is_among(path, inputs):
        raise QoptError(f"writing {path} would destroy part of the input", "choose another name")


def refuse_another_kind(path: Path, kind: str) -> None:
    """As in `-o model.onnx`. An earlier result under an unusual name is known by its start."""
    suffixes, start = _KINDS[kind]
    suffix = Path(os.path.realpath(path)).suffix.lower()
    if path.is_file() and suffix not in suffixes:
        with path.open("rb") as file:
            if suffix in _CHECKPOINTS or file.read(len(start)).lower() not in (b"", start):
                raise QoptError(
                    f"writing {path} would destroy a file that is not {kind}",
                    f"choose another name, such as {path.stem}{suffixes[0]}",
                )


def refuse_to_lose(path: Path, models: Iterable[Path], loss: str) -> None:
    """`loss` says why the result cannot stand in for the model that was read."""
    if is_among(path, models):
        raise QoptError(
            f"writing {path} would destroy the original model, since the result {loss}",
            "choose another name",
        )


class Staging:
    """Files written beside their destinations, to be renamed into place together."""

    def __init__(self) -> None:
        self.drafts: dict[Path, Path] = {}  # by their destinations
        self.stale: list[Path] = []

    def writes(self, path: Path) -> bool:
        return Path(os.path.realpath(path)) in self.drafts

    def remove(self, path: Path) -> None:
        """The file goes once the new ones are in place."""
        self.stale.append(path)

    def write(self, path: Path, chunks: Iterable[Chunk]) -> None:
        with self.open(path) as file:
            file.writelines(chunks)

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        _check_file_name(path)
        if self.writes(path):
            raise QoptError(f"two results would be one file, {path}", "give them two names")
        final = Path(os.path.realpath(path))  # through a link, not over it
        draft = final.with_name(f".qopt-{secrets.token_hex(6)}.tmp")
        self.drafts[final] = draft
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                shutil.copymode(final, draft)
        except OSError as error:
            raise QoptError(
                f"cannot write {path}: {error.strerror}", "free some space or choose another folder"
            ) from None


@contextmanager
def staging() -> Iterator[Staging]:
    """Put every file written in the block in place once all of them are complete."""
    stage = Staging()
    try:
        yield stage
        for final, draft in stage.drafts.items():
            try:
                draft.replace(final)
            except OSError as error:
                raise QoptError(
                    f"cannot replace {final}: {error.strerror}", "choose another name"
                ) from None
        for path in stage.stale:
            if not stage.writes(path):
                path.unlink(missing_ok=True)
    finally:
        for draft in stage.drafts.values():
            if draft.exists():
                draft.unlink()
