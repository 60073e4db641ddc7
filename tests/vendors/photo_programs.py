"""Run a folder's photo.py in this process, and make photos for it."""

import runpy
import sys
from contextlib import chdir
from unittest import mock

import numpy as np
from PIL import Image


def save_photo(path, size=(144, 72), seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // 5, size[0] // 5, 3), np.uint8)
    Image.fromarray(coarse).resize(size).save(path)
    return path


def printed_by(folder, capsys, *arguments):
    """The lines before the last, which names the picture. That goes beside the folder."""
    capsys.readouterr()
    with mock.patch.object(sys, "argv", ["photo.py", *map(str, arguments)]), chdir(folder.parent):
        runpy.run_path(str(folder / "photo.py"), run_name="__main__")
    return capsys.readouterr().out.splitlines()[:-1]


def table(lines):
    """A row of x1, y1, x2, y2 and score for each detection."""
    return np.array([line.split()[:5] for line in lines], float).reshape(-1, 5)
