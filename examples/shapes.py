"""Make the tutorial's folder: a small trained detector, and labelled drawings of shapes.

    python examples/shapes.py FOLDER

It gets shapes.onnx, photos/ to calibrate on, and val/ with labels/ in YOLO's format to score on.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE = 128
CLASSES = ("circle", "square", "triangle")
MODEL = Path(__file__).with_name("shapes.onnx")

Box = tuple[int, float, float, float]  # the class, the centre's x and y, and the side, in pixels


def drawing(random: np.random.Generator) -> tuple[Image.Image, list[Box]]:
    """Up to four bright shapes, which do not overlap, on a dark and uneven ground."""
    ground = random.integers(0, 130, (4, 4, 3), np.uint8)
    image = Image.fromarray(ground).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    pen, boxes = ImageDraw.Draw(image), list[Box]()
    for _ in range(4):
        kind, side = int(random.integers(len(CLASSES))), int(random.integers(14, 48))
        left, top = (int(place) for place in random.integers(0, SIZE - side, 2))
        x, y, right, bottom = left + side / 2, top + side / 2, left + side - 1, top + side - 1
        if any(max(abs(x - u), abs(y - v)) < (side + other) / 2 for _, u, v, other in boxes):
            continue
        colour = tuple(int(value) for value in random.integers(90, 256, 3))
        if CLASSES[kind] == "circle":
            pen.ellipse((left, top, right, bottom), colour)
        elif CLASSES[kind] == "square":
            pen.rectangle((left, top, right, bottom), colour)
        else:
            pen.polygon([(left, bottom), (right, bottom), (x, top)], colour)
        boxes.append((kind, x, y, side))
    return image, boxes


def write_folder(folder: Path, count: int = 128) -> None:
    random = np.random.default_rng(1)  # the training used another seed
    for name in ("photos", "val", "labels"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(MODEL, folder)
    for number in range(count):
        drawing(random)[0].save(folder / f"photos/{number:03}.png")
        image, boxes = drawing(random)
        image.save(folder / f"val/{number:03}.png")
        rows = (f"{k} {x / SIZE} {y / SIZE} {s / SIZE} {s / SIZE}\n" for k, x, y, s in boxes)
        (folder / f"labels/{number:03}.txt").write_text("".join(rows), "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_folder(Path(sys.argv[1]))
