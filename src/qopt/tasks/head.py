"""The one description of a model's head, for evaluating, quantizing and exporting.

A detector's head is a few *levels*, one for each stride. The last convolutions of a level give
its *raw tensors*, and a `Coding` holds the formulas that turn those into boxes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from qopt.graph.core import Array
from qopt.graph.parts import Part

Task = Literal[
    "classification",
    "detection",
    "instance-segmentation",
    "pose",
    "oriented-detection",
    "segmentation",
    "keypoints",
    "text",
    "embedding",
    "depth",
    "map",
    "unknown",
]
TASKS: tuple[Task, ...] = get_args(Task)
# "pose" finds objects with their keypoints; "keypoints" is for an image of one object.
DETECTION_TASKS: tuple[Task, ...] = (
    "detection",
    "instance-segmentation",
    "pose",
    "oriented-detection",
)

Role = Literal["box", "objectness", "classes", "keypoints", "coefficients", "angle"]
Activation = Literal["none", "sigmoid", "softmax", "argmax"]
Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class Coding:
    """How raw values t become an object. `cell` is a cell's column and row.

    yolov5:    centre (2 sigmoid(t) - 0.5 + cell) x stride; size (2 sigmoid(t))^2 x anchor
    yolox:     centre (t + cell) x stride; size exp(t) x stride
    ssd:       centre (cell + 0.5) x stride + v0 x t x anchor; size exp(v1 x t) x anchor
    distances: left, top, right and bottom, in strides, from (cell + cell_offset) x stride

    With more than one bin, a distance is the mean bin under a softmax (DFL). An object's score is
    that of its class, times sigmoid(objectness) where the head has one.
    """

    box: Literal["yolov5", "yolox", "ssd", "distances"]
    bins: int = 1
    cell_offset: float = 0.5
    variances: tuple[float, float] = (0.1, 0.2)  # v0 and v1
    scores: Literal["sigmoid", "softmax"] = "sigmoid"
    # A keypoint is (gain x t + cell + offset) x stride, and its visibility is sigmoid(t).
    keypoint_gain: float = 2.0
    keypoint_offset: float = 0.0
    angle: Literal["sigmoid", "radians"] = "sigmoid"  # (sigmoid(t) - 0.25) x pi, or t itself


@dataclass(frozen=True)
class RawTensor:
    """The NCHW result of a last convolution, before any activation.

    Its channels go anchor by anchor, and `roles` lists those of one anchor, in order.
    """

    name: str
    roles: tuple[tuple[Role, int], ...]


@dataclass(frozen=True)
class Level:
    grid: tuple[int, int]  # rows, columns
    step: tuple[float, float]  # input pixels from one cell to the next, in x and y
    tensors: tuple[RawTensor, ...]
    anchors: tuple[tuple[float, float], ...] = ()  # width and height, in input pixels

    @property
    def stride(self) -> int:
        """Only an SSD's steps can differ from this."""
        return round(self.step[0])

    @property
    def cells(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def per_cell(self) -> int:
        return len(self.anchors) or 1

    def tensor(self, role: Role) -> str | None:
        """The name of the raw tensor that holds this role."""
        return next((raw.name for raw in self.tensors if role in dict(raw.roles)), None)

    def raw_layout(self) -> "Layout":
        layout: dict[str, Columns] = {}
        for raw in self.tensors:
            start, width = 0, sum(count for _, count in raw.roles)
            for role, count in raw.roles:
                layout[role] = Columns(raw.name, "akc", width, start, start + count)
                start += count
        return layout


@dataclass(frozen=True)
class Columns:
    """Where a tensor holds one role, when it is seen as a table with a row for each candidate."""

    tensor: str
    order: str  # of the axes in memory: (a)nchor, (c)ell and the table's (k) columns
    width: int  # of the whole table
    start: int
    stop: int
    form: str = "raw"  # how far the model has decoded the values; see `formulas`
    first_row: int | None = None  # of this level, where the tensor joins all levels

    def read(self, tensors: Tensors, anchors: int = 1, cells: int = -1) -> Array:
        """A view of one input's tensor, as [anchors, cells, columns]."""
        array = tensors[self.tensor]
        if self.first_row is not None:
            rows = slice(self.first_row, self.first_row + anchors * cells)
            if self.order[0] == "k":
                array = array.reshape(self.width, -1)[:, rows]
            else:
                array = array.reshape(-1, self.width)[rows]
        sizes = {"a": anchors, "c": cells, "k": self.width}
        array = array.reshape([sizes[axis] for axis in self.order])
        return array.transpose([self.order.index(a) for a in "ack"])[..., self.start : self.stop]


Layout = Mapping[str, Columns]  # by role


@dataclass(frozen=True)
class Measured:
    """A part of an output, and the axes whose slices the general measure judges one by one."""

    part: Part
    channel_axes: tuple[int, ...]


@dataclass(frozen=True)
class Head:
    """What a model is for, and how to read its outputs."""

    task: Task
    # yolov5 (v7 too), yolox, yolov6, yolov8 (v9 and 11 too), yolov10, yolo26, nanodet,
    # anchor-free, ssd, detr, simcc, heatmap or ctc; otherwise the task. A vendor's decoder must
    # be chosen by `coding`, since several families share their formulas.
    family: str
    outputs: tuple[str, ...]  # those that decoding reads
    input_size: tuple[int, int] | None = None  # height and width, if they are fixed
    batch_axis: int | None = 0  # None where the outputs describe a single input
    channels_last: bool = False  # of an output that is a map

    classes: int = 0  # with the background, or a text model's blank
    class_names: tuple[str, ...] = ()  # one for each class, or none; a text model's characters
    background: int | None = None  # the class that means "nothing"
    activation: Activation = "none"  # what the model's outputs have already done to the scores
    keypoint_shape: tuple[int, int] | None = None  # how many, and 2 or 3 values for each

    coding: Coding | None = None  # of a detector with levels
    levels: tuple[Level, ...] = ()  # the finest first
    prototypes: str | None = None  # the NCHW output that mask coefficients weigh
    mask_coefficients: int = 0
    selection: Literal["nms", "topk"] | None = None  # how the graph itself picks its detections

    # True if decoding random raw tensors by `coding` gave the boxes that the model computes.
    proved: bool = False
    # What the graph cannot show and was taken from convention, as sentences for the user.
    assumptions: tuple[str, ...] = ()
    # The anchors are stand-ins: good for comparing two models, but not for labels or an export.
    anchors_missing: bool = False

    # Where the outputs hold each role: a layout for each level, or a single one for a list of
    # detections, in which "classes" holds the scores and "label" any class numbers.
    layouts: tuple[Layout, ...] = field(default=(), repr=False)
    measured: tuple[Measured, ...] = field(default=(), repr=False)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(level.stride for level in self.levels)

    @property
    def raw_tensors(self) -> tuple[str, ...]:
        """Where to cut a detector: its raw tensors, the finest level first, then any prototypes."""
        names = tuple(raw.name for level in self.levels for raw in level.tensors)
        return (*names, self.prototypes) if self.prototypes else names

    @property
    def decoded(self) -> bool:
        """Whether the outputs hold finished boxes."""
        return any(layout["box"].form.startswith("xy") for layout in self.layouts)

    def class_name(self, number: int) -> str:
        return self.class_names[number] if 0 <= number < len(self.class_names) else str(number)

    @property
    def description(self) -> str:
        """A phrase that completes "The model is ..."."""
        classes = f"{self.classes:,} class" + "es" * (self.classes != 1)
        points = self.keypoint_shape[0] if self.keypoint_shape else 0
        if self.task not in DETECTION_TASKS:
            return {
                "classification": f"a classifier with {classes}",
                "segmentation": "a semantic segmentation model"
                + f" with {classes}" * bool(self.classes),
                "keypoints": f"{_FAMILIES.get(self.family)} pose model with {points} keypoints",
                "text": f"a CTC text recogniser with {self.classes - 1:,} characters",
                "embedding": "an embedding model",
                "depth": "a depth model",
                "map": "a model that gives a dense map",
                "unknown": "of no kind that qopt knows",
            }[self.task]
        extra = {
            "instance-segmentation": " and masks",
            "pose": f" and {points} keypoints",
            "oriented-detection": " and oriented boxes",
        }.get(self.task, "")
        strides = " at strides " + ", ".join(map(str, self.strides)) if self.levels else ""
        ending = {"nms": "ends in NMS", "topk": "picks its best boxes"}.get(
            self.selection or "",
            "decodes its boxes" if self.decoded else "does not decode its boxes",
        )
        return f"{_FAMILIES[self.family]} detector with {classes}{extra}{strides}, which {ending}"


_FAMILIES = {
    "yolov5": "a YOLOv5-style",
    "yolox": "a YOLOX-style",
    "yolov6": "a YOLOv6-style",
    "yolov8": "a YOLOv8-style",
    "yolov10": "a YOLOv10-style",
    "yolo26": "a YOLO26-style",
    "nanodet": "a NanoDet-style",
    "anchor-free": "an anchor-free",
    "ssd": "an SSD-style",
    "detr": "a DETR-style",
    "simcc": "a SimCC",
    "heatmap": "a heatmap",
}
