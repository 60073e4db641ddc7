"""Take frames from a video, spread evenly over it. PyAV, of the `video` extra, decodes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING

from qopt.data.spool import Spool
from qopt.errors import QoptError
from qopt.files import refuse_lfs_pointer
from qopt.graph.core import Array

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer
    from PIL.Image import Image

VIDEO_SUFFIXES = (
    *(".264", ".265", ".3gp", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v"),
    *(".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
)
MOST_FRAMES = 256  # of all the videos in a folder or a list
# Where a stream was cut, up to so many frames may refer to pictures that are gone.
_MOST_UNDECODABLE = 16
_FIX = "encode it again, or save its frames as images"


class Video:
    """Decodes the file once and in order, since seeking is inexact in many formats."""

    def __init__(self, path: Path, most: int, prepare: Callable[["Image"], Array]) -> None:
        self._path, self._prepare = path, prepare
        with _opened(path) as container:
            packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(video=0))
            self.length = sum(not packet.is_discard for packet in packets if packet.size)
        if not self.length:
            raise QoptError(f"the video {path} has no frames", _FIX)
        self.count = min(most, self.length)
        self._rest, self._kept = self._chosen(), Spool[Array]()

    def rows(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Of the `count` frames that are taken, those with these numbers."""
        for number in numbers:
            while len(self._kept) <= number:
                self._kept.append(next(self._rest))
            yield self._kept[number]

    def _chosen(self) -> Iterator[Array]:
        """The middle frame of each of `count` equal stretches."""
        with _opened(self._path) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            frames = container.decode(video=0)
            frame, decoded = None, 0
            for number in range(self.count):
                wanted = (2 * number + 1) * self.length // (2 * self.count)
                while decoded <= wanted and (following := next(frames, None)) is not None:
                    frame, decoded = following, decoded + 1
                if frame is None or wanted - decoded >= _MOST_UNDECODABLE:
                    raise QoptError(
                        f"only {decoded:,} of the {self.length:,} frames of {self._path} "
                        "can be decoded",
                        _FIX,
                    )
                yield self._prepare(self._upright(frame))

    def _upright(self, frame: "VideoFrame") -> "Image":
        from PIL import Image

        bits = [component.bits for component in frame.format.components]
        if len(bits) == 1 and bits[0] > 8:
            raise QoptError(
                f"{self._path} has grey values of {bits[0]} bits, and videos are read at 8",
                "save its frames as 16-bit PNG files",
            )
        image = Image.fromarray(frame.to_ndarray(format="rgb24"))
        return image.rotate(frame.rotation, expand=True)


@contextmanager
def _opened(path: Path) -> Iterator["InputContainer"]:
    try:
        import av
    except ImportError:
        raise QoptError(
            f"{path} is a video, and reading one needs the package PyAV",
            "run `pip install av`, which is qopt's extra `video`, or save the frames as images",
        ) from None
    # Before version 19, a title that is not UTF-8 is an error by default.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # FFmpeg would take what precedes a colon in a relative path for a protocol.
        with av.open(str(path.absolute()), **lenient) as container:
            if not container.streams.video:
                raise QoptError(f"{path} holds no video", "give a video, or images")
            yield container
    except av.FFmpegError as error:
        refuse_lfs_pointer(path)
        raise QoptError(f"cannot read the video {path}: {error.strerror}", _FIX) from None
