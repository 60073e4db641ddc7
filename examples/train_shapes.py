"""Train shapes.onnx, the tutorial's YOLOX-style detector. It needs torch, and takes two minutes.

Like many real detectors, it has a 6x6 stem and a 5x5 pool, which TIDL does not accept, and
depthwise layers, which are hard to quantize.
"""

import numpy as np
import onnx
import torch
from shapes import CLASSES, MODEL, SIZE, Box, drawing
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (8, 16)
LARGE = 28  # pixels; from this side on, a shape belongs to the coarser stride
STEPS, BATCH, DRAWINGS = 1500, 16, 3000


def block(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


def separable(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(block(inputs, inputs, 3, stride, inputs), block(inputs, outputs))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stem = block(3, 8, 6, 2), block(8, 16, 3, 2)
        self.fine = nn.Sequential(*stem, separable(16, 32, 2), separable(32, 32), separable(32, 32))
        self.coarse = nn.Sequential(separable(32, 48, 2), separable(48, 48))
        self.pool, self.mix = nn.MaxPool2d(5, 1, 2), block(96, 32)
        self.necks = nn.ModuleList(separable(32, 32) for _ in STRIDES)
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(32, count, 1) for count in (4, 1, len(CLASSES)))
            for _ in STRIDES
        )

    def raw(self, images: Tensor) -> list[list[Tensor]]:
        """For each stride, the boxes, the objectness and the classes."""
        fine = self.fine(images)
        coarse = self.coarse(fine)
        maps = fine, self.mix(torch.cat([coarse, self.pool(coarse)], 1))
        ends = [neck(features) for neck, features in zip(self.necks, maps, strict=True)]
        return [[conv(end) for conv in head] for end, head in zip(ends, self.heads, strict=True)]

    def forward(self, images: Tensor) -> Tensor:
        levels = [
            torch.cat([box, found.sigmoid(), classes.sigmoid()], 1).flatten(2)
            for box, found, classes in self.raw(images)
        ]
        rows = torch.cat(levels, 2).transpose(1, 2)
        cells = [(x, y, s) for s in STRIDES for y in range(SIZE // s) for x in range(SIZE // s)]
        grid, step = torch.from_numpy(np.float32(cells)[:, :2]), np.float32(cells)[:, 2:]
        centre, side, scores = rows.split([2, 2, 1 + len(CLASSES)], 2)
        stride = torch.from_numpy(step)
        return torch.cat([(centre + grid) * stride, side.exp() * stride, scores], 2)


def wanted(boxes: list[Box], stride: int) -> np.ndarray:
    """The four cells around a shape's centre predict it."""
    cells = SIZE // stride
    maps = np.zeros((5 + len(CLASSES), cells, cells), np.float32)
    for kind, x, y, side in boxes:
        if (side >= LARGE) != (stride == STRIDES[-1]):
            continue
        u, v, size = x / stride, y / stride, np.log(side / stride)
        for column in np.clip([round(u) - 1, round(u)], 0, cells - 1):
            for row in np.clip([round(v) - 1, round(v)], 0, cells - 1):
                maps[:, row, column] = u - column, v - row, size, size, 1, *np.eye(3)[kind]
    return maps


def loss(raw: list[Tensor], truth: Tensor) -> Tensor:
    box, found, classes = raw
    is_object, entropy = truth[:, 4:5], functional.binary_cross_entropy_with_logits
    total = 3 * ((box - truth[:, :4]).abs() * is_object).sum()
    total += (entropy(classes, truth[:, 5:], reduction="none") * is_object).sum()
    return (total + entropy(found, is_object, reduction="sum")) / BATCH


def train() -> Detector:
    torch.manual_seed(0)
    random, model = np.random.default_rng(0), Detector()
    drawn = [drawing(random) for _ in range(DRAWINGS)]
    images = torch.from_numpy(np.stack([image for image, _ in drawn])).permute(0, 3, 1, 2)
    truths = [torch.from_numpy(np.stack([wanted(b, s) for _, b in drawn])) for s in STRIDES]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    for _ in range(STEPS):
        chosen = torch.randint(DRAWINGS, (BATCH,))
        levels = zip(model.raw(images[chosen] / 255), truths, strict=True)
        optimizer.zero_grad()
        torch.stack([loss(raw, truth[chosen]) for raw, truth in levels]).sum().backward()
        optimizer.step()
        schedule.step()
    return model.eval()


if __name__ == "__main__":
    names = {"input_names": ["images"], "output_names": ["found"]}
    example = (torch.zeros(1, 3, SIZE, SIZE),)
    torch.onnx.export(train(), example, MODEL, opset_version=13, dynamo=False, **names)
    exported = onnx.load(MODEL)
    onnx.helper.set_model_props(exported, {"names": str(dict(enumerate(CLASSES)))})
    onnx.save(exported, MODEL)
