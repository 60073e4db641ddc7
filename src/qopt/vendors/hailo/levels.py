"""Settings for each optimization level that agree with one another and with the data."""

from dataclasses import dataclass

from qopt.graph.core import Graph
from qopt.graph.cost import elements


@dataclass(frozen=True)
class Level:
    number: int
    algorithm: str  # its name in post_quantization_optimization
    images: int  # that it takes unless told otherwise; 0 for no more than the calibration's


LEVELS = (
    Level(0, "", 0),
    Level(1, "bias_correction", 0),
    Level(2, "finetune", 1024),
    Level(3, "adaround", 256),
    Level(4, "adaround", 1024),
)
MOST_IMAGES = max(level.images for level in LEVELS)
CALIBRATION_IMAGES = 64
# The Model Zoo's batch size, at its usual size of image.
_ZOO_BATCH, _ZOO_ELEMENTS = 8, 640 * 640 * 3
# One user's log: YOLO11m at 1024x1024, whose largest Conv gives 64 maps of 512x512.
_REPORTED_GB, _REPORTED_IMAGES, _REPORTED_ELEMENTS = 188.79, 1023, 64 * 512 * 512


def batch_size(graph: Graph) -> int:
    size = _ZOO_BATCH
    while size > 1 and size * sum(map(elements, graph.inputs)) > _ZOO_BATCH * _ZOO_ELEMENTS:
        size //= 2
    return size


def images_for(level: Level, images: int) -> int:
    """`images` is 0 where their number is not known."""
    return min(level.images or CALIBRATION_IMAGES, images or MOST_IMAGES)


def usual_level(images: int) -> Level:
    """The one that Hailo's tool picks by itself on a machine with a GPU."""
    fine_tuning = LEVELS[2]
    return fine_tuning if images_for(fine_tuning, images) == fine_tuning.images else LEVELS[1]


def settings(level: Level, images: int, batch: int) -> list[str]:
    batch = min(batch, images or batch)
    lines = [
        f"model_optimization_flavor(optimization_level={level.number}, compression_level=0)",
        f"model_optimization_config(calibration, batch_size={batch}, "
        f"calibset_size={images_for(LEVELS[0], images)})",
    ]
    if level.images:
        every_layer = ", mode=train_all" * (level.algorithm == "adaround")
        lines.append(
            f"post_quantization_optimization({level.algorithm}, policy=enabled, "
            f"batch_size={batch}, dataset_size={images_for(level, images)}{every_layer})"
        )
    return lines


def adaround_disk(graph: Graph, images: int) -> str:
    """The one reported figure, scaled by the images and by the largest layer's result."""
    results = (
        elements(node.results[0]) for node in graph if node.kind in ("Conv", "MatMul", "Gemm")
    )
    share = max(results, default=0) / _REPORTED_ELEMENTS * images / _REPORTED_IMAGES
    size = _REPORTED_GB * share
    return f"{float(f'{size:.2g}'):g} GB" if size >= 0.1 else "under 0.1 GB"
