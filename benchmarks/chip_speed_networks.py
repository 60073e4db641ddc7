"""Build the networks whose times the vendors publish, with random weights, for chip_speed.py.

    python benchmarks/chip_speed_networks.py FOLDER

It needs torch, torchvision, timm and ultralytics, but not qopt. A detector ends at its last
convolutions, since the chips leave its decoding to other code.
"""

import sys
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn
from ultralytics.nn.tasks import DetectionModel

TORCHVISION = [
    "resnet18",
    "resnet34",
    "resnet50",
    "resnext50_32x4d",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "mnasnet0_5",
    "squeezenet1_1",
    "regnet_x_400mf",
    "regnet_x_800mf",
    "regnet_x_1_6gf",
    "regnet_y_800mf",
    "efficientnet_b0",
]
TIMM = {"mobilenetv1_100": 224, "efficientnet_lite0": 224, "efficientnet_lite2": 260}
TIMM |= {"deit_tiny_patch16_224": 224}
ULTRALYTICS = ["yolov8n", "yolov8s", "yolov8m", "yolo11n", "yolo11s"]
# TI's YOLOX with Relu: its width and its input size.
YOLOX_LITE = {"nano": (16, 416), "tiny": (24, 416), "s": (32, 640)}


def conv(inputs, outputs, kernel=1, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.ReLU())


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs, depth=1, residual=False):
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.main, self.side = conv(inputs, half), conv(inputs, half)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(half, half), conv(half, half, 3)) for _ in range(depth)
        )
        self.last = conv(outputs, outputs)

    def forward(self, x):
        y = self.main(x)
        for block in self.blocks:
            y = y + block(y) if self.residual else block(y)
        return self.last(torch.cat([y, self.side(x)], 1))


class PoolPyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = conv(width, width // 2), conv(2 * width, width)
        self.pool = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(3, 1, 1))

    def forward(self, x):
        levels = [self.first(x)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        return self.last(torch.cat(levels, 1))


class DecoupledHead(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.stem = conv(inputs, width)
        self.towers = nn.ModuleList(
            nn.Sequential(conv(width, width, 3), conv(width, width, 3)) for _ in range(2)
        )
        self.ends = nn.ModuleList(nn.Conv2d(width, count, 1) for count in (4, 1, 80))

    def forward(self, x):
        x = self.stem(x)
        boxes, classes = (tower(x) for tower in self.towers)
        return [end(y) for end, y in zip(self.ends, (boxes, boxes, classes), strict=True)]


class YoloxLite(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.to_8 = nn.Sequential(
            *(conv(3, 12, 3, 2), conv(12, w, 3), conv(w, 2 * w, 3, 2)),
            *(CrossStage(2 * w, 2 * w, 1, True), conv(2 * w, 4 * w, 3, 2)),
            CrossStage(4 * w, 4 * w, 3, True),
        )
        self.to_16 = nn.Sequential(conv(4 * w, 8 * w, 3, 2), CrossStage(8 * w, 8 * w, 3, True))
        self.to_32 = nn.Sequential(
            *(conv(8 * w, 16 * w, 3, 2), PoolPyramid(16 * w)),
            *(CrossStage(16 * w, 16 * w), conv(16 * w, 8 * w)),
        )
        self.up = nn.Upsample(scale_factor=2)
        self.up_16 = nn.Sequential(CrossStage(16 * w, 8 * w), conv(8 * w, 4 * w))
        self.up_8 = CrossStage(8 * w, 4 * w)
        self.down_8, self.out_16 = conv(4 * w, 4 * w, 3, 2), CrossStage(8 * w, 8 * w)
        self.down_16, self.out_32 = conv(8 * w, 8 * w, 3, 2), CrossStage(16 * w, 16 * w)
        self.heads = nn.ModuleList(DecoupledHead(n * w, 4 * w) for n in (4, 8, 16))

    def forward(self, x):
        at_8 = self.to_8(x)
        at_16 = self.to_16(at_8)
        at_32 = self.to_32(at_16)
        at_16 = self.up_16(torch.cat([self.up(at_32), at_16], 1))
        at_8 = self.up_8(torch.cat([self.up(at_16), at_8], 1))
        at_16 = self.out_16(torch.cat([self.down_8(at_8), at_16], 1))
        at_32 = self.out_32(torch.cat([self.down_16(at_16), at_32], 1))
        maps = zip(self.heads, (at_8, at_16, at_32), strict=True)
        return [y for head, x in maps for y in head(x)]


def without_decoding(name):
    model = DetectionModel(f"{name}.yaml", verbose=False).eval().fuse(verbose=False)
    head = model.model[-1]
    towers = [*enumerate(head.cv2), *enumerate(head.cv3)]
    head.forward = lambda maps: [tower(maps[level]) for level, tower in towers]
    return model


def networks():
    for name in TORCHVISION:
        yield name, torchvision.models.get_model(name), 224
    for name, size in TIMM.items():
        yield name, timm.create_model(name), size
    for name in ULTRALYTICS:
        yield name, without_decoding(name), 640
    for name, (width, size) in YOLOX_LITE.items():
        yield f"yolox_{name}_lite", YoloxLite(width), size


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, network, size in networks():
        image, path = torch.zeros(1, 3, size, size), folder / f"{name}.onnx"
        with torch.no_grad():
            torch.onnx.export(network.eval(), (image,), path, opset_version=17, dynamo=False)
        print(path)
