"""Hand a detector's decoding and NMS to TIDL's detection layer, if that gives the same boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from qopt.data.feeds import Feed
from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.build import Builder
from qopt.graph.core import Graph, Node, Value
from qopt.graph.extract import copy_of, extract
from qopt.graph.opsets import move_to_opset
from qopt.graph.spelling import Unbuildable
from qopt.graph.splice import needed
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.tasks.decoding import decode
from qopt.tasks.detections import Thresholds
from qopt.tasks.head import Columns, Head, Tensors
from qopt.tasks.predictions import Prediction
from qopt.vendors.common import decoder
from qopt.vendors.common.endings import end_with
from qopt.vendors.common.exported import ExportedFolder, Predictor, Runner, float_runner
from qopt.vendors.common.handover import MODEL, Handover, keep_on_host
from qopt.vendors.ti import detection_layer, meta_arch
from qopt.vendors.ti.detection_layer import DetectionLayer
from qopt.vendors.ti.finish import Plan
from qopt.vendors.ti.meta_arch import Joined, Made, MetaArch

FILE = "meta_arch.prototxt"
_DECODER = "TIDL's detection layer"
_MOST_FILE_BYTES = 1 << 20
_EPSILON = 1e-5


@dataclass(frozen=True)
class Detector:
    meta_arch: MetaArch
    layer: DetectionLayer
    raws: list[Value]
    in_16_bits: list[Value]  # all the last layers or none, since the layer reads one type

    def model(self, graph: Graph) -> Graph:
        """The graph with the outputs that the layer gives."""
        detection_layer.append(model := copy_of(graph), self.layer)
        return model


def hand_over(handover: Handover) -> Detector | None:
    """Cut the graph at the tensors that the layer reads, or note why the host keeps decoding."""
    return decoder.offer(handover, _DECODER, _cut_for_layer)


def _cut_for_layer(handover: Handover) -> Detector:
    graph, head = handover.graph, handover.head
    limits = decoder.thresholds(handover, meta_arch.USUAL_THRESHOLDS)

    def unused_name(name: str) -> str:
        taken = name in graph.names
        graph.names.add(name)
        return graph.fresh_name(name, "tidl") if taken else name

    described = meta_arch.describe(head, limits, unused_name)
    layer = detection_layer.read(described.text, FILE)
    _check_one_subgraph(handover)
    _prove(handover, layer, described.made)
    raws = decoder.raw_tensors_from_layers(handover)
    move_to_opset(graph, max(graph.opset, detection_layer.LEAST_OPSET))
    handover.host = _host_before(handover, raws)
    handover.end_at(raws)
    if not handover.tails:  # the folder must still show what the given model's outputs were
        handover.tails.append(extract(graph, raws, raws))
    _end_at_heads(graph, layer, described.made)
    # TI gives every YOLO's last layers 16 bits, and keeps an SSD's at 8.
    is_16_bit = layer.code_type != detection_layer.SSD or any(map(handover.is_16_bit, raws))
    joins = [raw.producer for raw in raws if raw.producer and raw.producer.kind == "Concat"]
    last_layers = [value for node in joins for value in node.reads] + raws
    return Detector(described, layer, raws, last_layers if is_16_bit else [])


def _prove(handover: Handover, layer: DetectionLayer, made: Made) -> None:
    values = handover.whole.values()
    raws = [values[name] for name in handover.head.raw_tensors]
    part = extract(handover.whole, raws, raws)
    move_to_opset(part, max(part.opset, detection_layer.LEAST_OPSET))
    _end_at_heads(part, layer, made)
    detection_layer.append(part, layer, select=False)
    run = float_runner(part)

    def formulas(raw: Tensors) -> decoder.Decoded:
        results = run(dict(raw))
        boxes, scores, *points = (results[value.name] for value in part.outputs)
        scores = scores * (np.arange(layer.classes) != layer.background)
        return decoder.Decoded(boxes, scores, *(p.reshape(len(p), -1, 3) for p in points))

    decoder.prove(handover, _DECODER, formulas)


def _end_at_heads(graph: Graph, layer: DetectionLayer, made: Made) -> None:
    builder, values = Builder(graph, "head"), graph.values()
    for name, how in made.items():
        if isinstance(how, Joined):
            values[name] = builder.one("Concat", *(values[raw] for raw in how.raws), axis=1)
        else:  # TIDL folds this into the Conv before it
            mean, variance = np.zeros_like(how.shifts), np.full_like(how.shifts, 1 - _EPSILON)
            operands = values[how.raw], how.factors, how.shifts, mean, variance
            values[name] = builder.one("BatchNormalization", *operands, epsilon=_EPSILON)
        values[name].name = name
    end_with(builder, [values[name] for name in layer.tensors])


def _host_before(handover: Handover, raws: Sequence[Value]) -> list[Node]:
    """A raw tensor may be a Concat, which is the layer's to read and no part of the decoding."""
    return [node for node in handover.host if node.results[0] not in raws]


def _check_one_subgraph(handover: Handover) -> None:
    """The importer may cut the model at any node for the Arm cores, so none may lie among these."""
    values = handover.graph.values()
    raws = [values[name] for name in handover.head.raw_tensors]
    body = extract(handover.graph, [], raws)
    partition = Partition(Judge(body, keep_on_host(handover.target, _host_before(handover, raws))))
    before_all = set(partition.nodes)
    for raw in body.outputs:
        before_all &= set(needed(partition.nodes, [raw])) - {raw.producer}
    for node in partition.nodes:
        if not partition.on_npu(node) and node not in before_all:
            raise decoder.Unfit(
                f"it needs all strides in one subgraph, and {node!r} between them is off the NPU"
            )


def head_of_outputs(head: Head, layer: DetectionLayer) -> Head:
    """How to read the layer's outputs."""
    first, last = layer.outputs[0], layer.outputs[-1]
    width = 6 + 3 * layer.keypoints if first == last else 5
    layout = {
        "box": Columns(first, "ack", width, 0, 4, "xyxy"),
        "classes": Columns(first, "ack", width, 4, 5, "sigmoid"),
        "label": Columns(last, "ack", *((width, 5, 6) if first == last else (1, 0, 1))),
    }
    if layer.keypoints:
        layout["keypoints"] = Columns(first, "ack", width, 6, width, "pixels")
    outputs = tuple(layer.outputs)
    return replace(
        head, outputs=outputs, batch_axis=None, levels=(), selection="nms", layouts=(layout,)
    )


def layer_in(folder: ExportedFolder) -> DetectionLayer:
    path = folder.path / FILE
    return detection_layer.read(read_text(path, _MOST_FILE_BYTES), str(path))


def predictor(folder: ExportedFolder) -> Predictor:
    """Decodes as the folder's meta-architecture file says now."""
    if not (raw_tensors := folder.plan(Plan).raw_tensors):
        return folder.own_predictor()
    path, layer = folder.path / FILE, layer_in(folder)
    model, run_network = folder.graph(MODEL), folder.runner(raw_tensors)
    values, head = model.values(), head_of_outputs(folder.head, layer)

    @cache
    def layer_with(thresholds: Thresholds) -> Runner:
        try:
            raws, heads = ([values[n] for n in names] for names in (raw_tensors, layer.tensors))
            part = extract(model, raws, heads)
            detection_layer.append(part, replace(layer, thresholds=thresholds))
        except (KeyError, ValueError, Unbuildable):
            raise QoptError(
                f"{path} does not fit the tensors of {MODEL}",
                "undo your changes to it, or export again",
            ) from None
        return float_runner(part)

    def predict(feed: Feed, thresholds: Thresholds) -> list[Prediction]:
        return decode(head, layer_with(thresholds)(dict(run_network(feed))), thresholds)

    rule = (
        f"TIDL gives NMS only the {layer.top_k:,} best candidates of each class (top_k in {FILE})."
    )
    return Predictor(predict, layer.thresholds, _DECODER, (rule,))
