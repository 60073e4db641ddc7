"""Decode a folder's detector as HailoRT would, with the settings in its NMS file."""

import json

import numpy as np

from qopt.data.feeds import Feed
from qopt.files import read_text
from qopt.tasks.detections import Thresholds
from qopt.tasks.predictions import Prediction
from qopt.vendors.common.exported import ExportedFolder, Predictor
from qopt.vendors.common.folder import blaming, damaged
from qopt.vendors.common.handover import MODEL
from qopt.vendors.hailo import hailort
from qopt.vendors.hailo.finish import NMS, Plan


def predictor(folder: ExportedFolder) -> Predictor:
    if not (plan := folder.plan(Plan)).heads:
        return folder.own_predictor()
    path, fault = folder.path / NMS, "does not fit the model"
    with blaming(path, fault):
        config = json.loads(read_text(path))
        thresholds = hailort.thresholds_in(config)
    ends = _ends(folder, plan)
    run = folder.runner([name for name, _ in ends.values()])

    def predict(feed: Feed, limits: Thresholds) -> list[Prediction]:
        tensors, levels = run(feed), []
        for nodes in plan.heads:
            maps = {}
            for key, node in zip(plan.keys, nodes, strict=True):
                name, is_activated = ends[node]
                array = tensors[name][0]
                maps[key] = array if is_activated else hailort.activated(key, array)
            levels.append(maps)
        with blaming(path, fault), np.errstate(over="ignore", invalid="ignore"):
            found = hailort.candidates(plan.meta_arch, config, levels)
            return [hailort.detections(config, found, limits)]

    rules = [
        f"Hailo's NMS drops a box that overlaps a better one of its class by {thresholds.iou:g} "
        f"or more, and keeps at most {thresholds.most:,} boxes of each class."
    ]
    if folder.head.selection == "topk":
        rules.append("Hailo's decoder runs NMS, although the model was trained to need none.")
    return Predictor(predict, thresholds, f"Hailo's {plan.meta_arch} decoder", tuple(rules))


def _ends(folder: ExportedFolder, plan: Plan) -> dict[str, tuple[str, bool]]:
    """For each last convolution, the chip's output, and whether that is its Sigmoid."""
    ends = {}
    for value in folder.graph(MODEL).outputs:
        if node := value.producer:
            is_activated = node.kind == "Sigmoid"
            layer = node.reads[0].producer if is_activated else node
            ends[layer.name if layer else ""] = value.name, is_activated
    if any(len(nodes) != len(plan.keys) or set(nodes) - ends.keys() for nodes in plan.heads):
        raise damaged(folder.path)
    return ends
