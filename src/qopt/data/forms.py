"""Recognize the forms in which a Python caller gives data."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from qopt.data.arrays import cut
from qopt.data.spool import Spool
from qopt.errors import QoptError
from qopt.graph.core import Array, Value
from qopt.graph.protos import is_plain


def is_image(given: object) -> bool:
    from PIL.Image import Image

    return isinstance(given, Image)


def repeatable(data: Any) -> Any:
    """Data that several `Dataset`s can read. What has no index may change its order, or run out."""
    is_stream = isinstance(data, Iterable) and not hasattr(data, "__getitem__")
    if not is_stream or is_single(data):
        return data
    return Spool(Path(item) if isinstance(item, os.DirEntry) else item for item in data)


def is_single(given: object) -> bool:
    """Whether this is one path, image, array or tensor, and not a collection of them."""
    return isinstance(given, str | os.PathLike) or hasattr(given, "__array__") or is_image(given)


def holds_files(given: object, value: Value) -> bool:
    """Whether this is a list of paths or images, and not of an array's rows."""
    if not is_plain(value.dtype) or not isinstance(given, list | tuple):
        return False
    return any(isinstance(item, str | os.PathLike) or is_image(item) for item in given)


def as_array(given: object, value: Value, where: str) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise QoptError(
            f"{where} does not convert to an array for {value.name!r}: {error}",
            "give rows of one length, and tensors that are detached and on the CPU",
        ) from None


def input_among(item: Any, value: Value, where: str) -> Any:
    """The one member of a tuple such as (image, label) that suits the input."""
    is_tuple = isinstance(item, list | tuple) and any(map(is_single, item))
    if not is_tuple or not is_plain(value.dtype) or all(isinstance(m, np.generic) for m in item):
        return item
    suited = [member for member in item if suits(member, value)]
    if len(suited) != 1:
        raise QoptError(
            f"{where} has {len(item)} members, of which {len(suited)} suit {value.name!r}",
            "give only the model's input in each item",
        )
    return suited[0]


def suits(member: Any, value: Value) -> bool:
    if isinstance(member, str | os.PathLike):
        return os.path.isfile(member)
    if is_image(member) or not is_single(member):
        return is_image(member)
    try:
        cut(as_array(member, value, "").shape, value, "", splits=False)
    except QoptError:
        return False
    return True
