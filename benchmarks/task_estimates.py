"""Set the label-free estimate beside the share of the real score that a degraded model keeps.

    python benchmarks/task_estimates.py FOLDER [--names NAME...] [--steps estimate default]

It needs torch beside qopt. It trains a tiny model for each task on drawn scenes, and keeps it in
FOLDER. The step `estimate` degrades each model to several degrees. The step `default` quantizes it
for each chip without labels. Real scores are computed here, apart from the detectors' mAP.
"""

import argparse
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

import qopt
from qopt import tasks
from qopt.graph.load import load
from qopt.graph.source import open_model

SIDE, STRIDES, BATCH = 64, (4, 8), 16
TRAINED_ON, SCORED_ON, ESTIMATED_ON, ESTIMATES = 4000, 600, 32, 4
PIXELS = {"mean": 127.5, "std": 127.5}
BEST_TEN = tasks.Thresholds(most=10)  # a scene has three objects at most
OUTLINES = np.array(
    [
        [(-1, -0.6), (0.3, -0.6), (1, 0), (0.3, 0.6), (-1, 0.6)],
        [(-1, -0.6), (1, -0.6), (0.2, 0), (1, 0.6), (-1, 0.6)],
        [(-1, 0), (-0.2, -0.6), (1, -0.3), (1, 0.3), (-0.2, 0.6)],
    ]
)
# A stick figure: each joint's parent, and the limb's direction in degrees and length in pixels.
PARENTS = (0, 0, 1, 1, 0, 4, 5, 0, 7, 8, 0, 10, 11, 12, 10, 14, 15)
DIRECTIONS = (0, 270, 220, 320, 180, 130, 110, 0, 50, 70, 90, 150, 100, 90, 30, 80, 90)
LENGTHS = (0, 7, 5, 5, 7, 9, 8, 7, 9, 8, 14, 5, 10, 9, 5, 10, 9)
COLOURS = np.random.default_rng(0).uniform(20, 235, (17, 3))


def smooth(random, cells, channels=3):
    values = torch.from_numpy(random.uniform(-1, 1, (1, channels, cells, cells)).astype("f"))
    return functional.interpolate(values, SIDE, mode="bilinear")[0].permute(1, 2, 0).numpy()


def photo(random, canvas):
    return (canvas + random.normal(0, 20, canvas.shape)).clip(0, 255).astype(np.uint8)


def objects_scene(random):
    """Up to three shapes on a slope in fog. The larger ones are nearer."""
    depth = np.linspace(random.uniform(6, 14), 4, SIDE)[:, None] * np.ones(SIDE)
    canvas, classes = 128 + 70 * smooth(random, 8), np.zeros((SIDE, SIDE), np.uint8)
    objects = []
    for size in np.sort(random.uniform(7, 17, random.integers(1, 4))):
        kind, angle = int(random.integers(3)), random.uniform(-0.7, 0.7)
        turn = size * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        centre = random.uniform(size, SIDE - size, 2)
        points = (OUTLINES[kind] + random.normal(0, 0.05, (5, 2))) @ turn + centre
        fine = Image.new("L", (4 * SIDE, 4 * SIDE))
        ImageDraw.Draw(fine).polygon((4 * points).ravel().tolist(), 255)
        mask = np.asarray(fine.reduce(4)) > 127
        canvas[mask] = COLOURS[kind] + random.normal(0, 45, 3)
        classes[mask], depth[mask] = kind + 1, 30 / size * random.lognormal(0, 0.1)
        corners = np.array([(-1, -0.6), (1, -0.6), (1, 0.6), (-1, 0.6)]) @ turn + centre
        found = {"points": points, "corners": corners, "mask": mask, "centre": centre}
        objects.append(found | {"kind": kind, "angle": angle, "size": size})
    canvas += (200 - canvas) * (1 - np.exp(-depth / 15))[..., None]
    return {"image": photo(random, canvas), "classes": classes, "depth": depth, "objects": objects}


def figure_scene(random):
    joints, scale = np.zeros((17, 2)), random.uniform(0.8, 1.15)
    for joint, parent in enumerate(PARENTS):
        angle = np.radians(DIRECTIONS[joint] + random.normal(0, 25))
        limb = scale * LENGTHS[joint] * np.array([np.cos(angle), np.sin(angle)])
        joints[joint] = joints[parent] + limb
    joints += SIDE / 2 - (joints.min(0) + joints.max(0)) / 2 + random.uniform(-3, 3, 2)
    image = Image.fromarray((128 + 70 * smooth(random, 8)).astype(np.uint8))
    for joint in random.permutation(17):
        colour = tuple((COLOURS[joint] + random.normal(0, 45, 3)).clip(0, 255).astype(int).tolist())
        ImageDraw.Draw(image).line([*joints[PARENTS[joint]], *joints[joint]], colour, 3)
    return {"image": photo(random, np.asarray(image)), "joints": joints.clip(0, SIDE - 1)}


def views_scene(random, spread=1.0):
    """Two views of one pattern: a query, and its match in the gallery.

    With less `spread`, the patterns come in ten families of lookalikes, and the views differ less.
    """
    own = 60 * smooth(random, 3) + 25 * smooth(random, 6)
    pattern = 128 + spread * own
    if spread < 1:
        pattern += 60 * smooth(np.random.default_rng(random.integers(10)), 3)

    def view():
        moved = np.roll(pattern, (spread * random.integers(-6, 7, 2)).astype(int), (0, 1))
        return photo(random, moved + spread * (35 * smooth(random, 4) + random.normal(0, 10, 3)))

    return {"image": view(), "match": view()}


EMBEDDINGS = {"embedding": views_scene, "lookalikes": partial(views_scene, spread=0.2)}
SCENES = {"keypoints": figure_scene, **EMBEDDINGS}
TRAINED_AS = {"argmax": "segmentation", "lookalikes": "embedding"}
DETECTORS = {"masks": 8, "pose": 15, "oriented": 1}  # the channels beside boxes and classes
NAMES = ("segmentation", "argmax", "keypoints", "depth", *EMBEDDINGS, *DETECTORS)


@cache
def drawn(draw, count, seed):
    random = np.random.default_rng(seed)
    return [draw(random) for _ in range(count)]


def scenes_for(name, count, seed):
    return drawn(SCENES.get(name, objects_scene), count, seed)


def stacked(scenes, key):
    return np.stack([scene[key] for scene in scenes])


def pixels(scenes, key="image"):
    return (stacked(scenes, key).transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)


def block(before, after, stride=1):
    convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.SiLU())


class Network(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.fine = nn.Sequential(block(3, 16, 2), block(16, 32, 2))
        self.coarse = nn.Sequential(block(32, 32, 2), block(32, 32), block(32, 32))
        self.merge, self.prototypes = block(32, 32), nn.Conv2d(32, DETECTORS["masks"], 3, 1, 1)
        self.last = nn.Conv2d(32, {"keypoints": 17, "depth": 1}.get(name, 4), 1)
        self.project = nn.Linear(32 * 16, 64)
        widths = (4, 3, DETECTORS.get(name, 1))
        self.heads = nn.ModuleList(nn.Conv2d(32, width, 1) for _ in STRIDES for width in widths)
        for classes in self.heads[1::3]:
            nn.init.constant_(classes.bias, -4)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        if self.name in EMBEDDINGS:
            return functional.normalize(self.project(functional.avg_pool2d(coarse, 2).flatten(1)))
        fine = self.merge(fine + functional.interpolate(coarse, scale_factor=2))
        if self.name in DETECTORS:
            raw = [head(fine if n < 3 else coarse) for n, head in enumerate(self.heads)]
            return (*raw, self.prototypes(fine)) if self.name == "masks" else tuple(raw)
        if self.name == "keypoints":
            return self.last(fine)
        maps = functional.interpolate(self.last(fine), scale_factor=4, mode="bilinear")
        if self.name == "depth":
            return functional.softplus(maps)
        return maps.argmax(1) if self.name == "argmax" else maps


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


def level_loss(name, stride, raw, prototypes, scenes):
    """The four cells around an object's centre find it, and score it by their box's IoU."""
    places, sides, extras, masks = [], [], [], []
    for row, one in ((row, one) for row, scene in enumerate(scenes) for one in scene["objects"]):
        for shift in ((-0.5, -0.5), (-0.5, 0.5), (0.5, -0.5), (0.5, 0.5)):
            cell = (one["centre"] / stride + shift).astype(int)
            points = one["corners" if name == "oriented" else "points"] / stride - cell - 0.5
            if name == "oriented":
                cos, sin = np.cos(one["angle"]), np.sin(one["angle"])
                points = points @ [[cos, -sin], [sin, cos]]
            places.append((row, one["kind"], *cell))
            sides.append([*-points.min(0), *points.max(0)])
            visible = np.column_stack([points, np.full(len(points), 3)])
            extras.append([one["angle"]] if name == "oriented" else visible.ravel())
            masks.append(one["mask"])
    (rows, kinds, x, y), sides = torch.tensor(np.array(places)).T, tensor(sides)
    boxes, extra = raw[0][rows, :, y, x], raw[2][rows, :, y, x]
    shared, given, wanted = (
        (s[:, :2] + s[:, 2:]).clamp(min=0).prod(1) for s in (boxes.minimum(sides), boxes, sides)
    )
    scores = torch.zeros_like(raw[1])
    scores[rows, kinds, y, x] = (shared / (given + wanted - shared)).detach()
    cross_entropy = functional.binary_cross_entropy_with_logits
    loss = cross_entropy(raw[1], scores, reduction="sum") / len(rows) + (boxes - sides).abs().mean()
    if name != "masks":
        return loss + 2 * (extra - tensor(extras)).abs().mean()
    wanted = functional.avg_pool2d(tensor(masks), 4)
    near = functional.max_pool2d((wanted > 0).float(), 3, 1, 1)
    logits = torch.einsum("nk,nkhw->nhw", extra, prototypes[0][rows])
    return loss + 3 * cross_entropy(logits, wanted, near, reduction="sum") / near.sum()


def loss_of(network, scenes):
    name, given = network.name, network(tensor(pixels(scenes)))
    if name == "segmentation":
        return functional.cross_entropy(given, tensor(stacked(scenes, "classes")).long())
    if name == "depth":
        return (given[:, 0].log() - tensor(stacked(scenes, "depth")).log()).abs().mean()
    if name == "keypoints":
        joints = tensor(stacked(scenes, "joints"))[..., None] / 4
        across, down = torch.exp(-((torch.arange(SIDE // 4) - joints) ** 2) / 2).unbind(2)
        return 100 * functional.mse_loss(given, down[..., None] * across[..., None, :])
    if name == "embedding":
        cosines = given @ network(tensor(pixels(scenes, "match"))).T
        return functional.cross_entropy(10 * cosines, torch.arange(len(scenes)))
    levels = zip(STRIDES, (given[:3], given[3:6]), strict=True)
    return sum(level_loss(name, stride, raw, given[6:], scenes) for stride, raw in levels)


def train(name, folder):
    torch.manual_seed(0)
    network, random = Network(name), np.random.default_rng(0)
    scenes, steps = scenes_for(name, TRAINED_ON, 0), 400 if name == "embedding" else 1200
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        rows = random.choice(len(scenes), BATCH, replace=False)
        loss_of(network, [scenes[row] for row in rows]).backward()
        optimizer.step()
        schedule.step()
    for network.name in (name, *(other for other in TRAINED_AS if TRAINED_AS[other] == name)):
        path, example = folder / f"{network.name}.onnx", torch.zeros(1, 3, SIDE, SIDE)
        torch.onnx.export(network.eval(), example, path, opset_version=17, dynamo=False)


def write_labels(name, scenes, folder):
    """As a user has them. Returns the folders of the images and of their labels."""
    images, labels = folder / name / "images", folder / name / "labels"
    for place in (images, labels):
        place.mkdir(parents=True, exist_ok=True)
    for number, scene in enumerate(scenes):
        Image.fromarray(scene["image"]).save(images / f"{number:04}.png", compress_level=0)
        label = labels / f"{number:04}"
        if name == "depth":
            np.save(label, scene["depth"])
        elif name in ("segmentation", "argmax"):
            Image.fromarray(scene["classes"]).save(label.with_suffix(".png"))
        elif name not in EMBEDDINGS:
            objects = scene.get("objects") or [{"kind": 0, "points": scene["joints"]}]
            label.with_suffix(".txt").write_text("".join(yolo_line(name, one) for one in objects))
    return images, labels


def yolo_line(name, one):
    points = one["corners" if name == "oriented" else "points"] / SIDE
    if name in ("keypoints", "pose"):
        box = [*(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)]
        points = np.append(box, np.column_stack([points, np.full(len(points), 2)]))
    return " ".join(map(str, [one["kind"], *points.ravel()])) + "\n"


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Its fused integer kernels saturate on some CPUs.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names, fed = [one.name for one in session.get_outputs()], session.get_inputs()[0].name
    return [dict(zip(names, session.run(None, {fed: x[None]}), strict=True)) for x in inputs]


def real_score(name, model, scenes, head, labels):
    """In percent: mIoU, PCK at 5% of the figure, depth within 1.25, recall at 1, or mAP."""
    if name in DETECTORS:
        found = [tasks.decode(head, one, BEST_TEN)[0] for one in run(model, pixels(scenes))]
        return tasks.score(head, found, labels)[0].value

    def outputs(key):
        return np.concatenate([y for one in run(model, pixels(scenes, key)) for y in one.values()])

    given = outputs("image")
    if name in EMBEDDINGS:
        gallery = outputs("match")
        nearest = (given @ gallery.T / np.linalg.norm(gallery, axis=1)).argmax(1)
        return 100 * np.mean(nearest == np.arange(len(scenes)))
    if name == "depth":
        given, wanted = np.maximum(given[:, 0], 1e-9), stacked(scenes, "depth")
        scales = np.median(wanted, (1, 2), keepdims=True) / np.median(given, (1, 2), keepdims=True)
        return 100 * np.mean(np.abs(np.log(given * scales / wanted)) < np.log(1.25))
    if name == "keypoints":
        wanted = stacked(scenes, "joints")
        peaks = np.array([[peak(heatmap) for heatmap in heatmaps] for heatmaps in given])
        reach = 0.05 * np.ptp(wanted, axis=1).max(1, keepdims=True)
        return 100 * np.mean(np.linalg.norm(4 * peaks - wanted, axis=2) <= reach)
    given, wanted = given if name == "argmax" else given.argmax(1), stacked(scenes, "classes")
    pairs = [(given == kind, wanted == kind) for kind in range(4)]
    return 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])


def peak(heatmap):
    y, x = np.unravel_index(heatmap.argmax(), heatmap.shape)
    if not (0 < x < heatmap.shape[1] - 1 and 0 < y < heatmap.shape[0] - 1):
        return x, y
    slopes = heatmap[y, x + 1] - heatmap[y, x - 1], heatmap[y + 1, x] - heatmap[y - 1, x]
    return np.sign(slopes) / 4 + (x, y)


def coarser_weights(model, bits):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for weight in (one for one in model.graph.initializer if len(one.dims) > 1):
        values = onnx.numpy_helper.to_array(weight)
        step = np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True) / 2 ** (bits - 1)
        weight.raw_data = (np.round(values / step) * step).astype(np.float32).tobytes()
    return model


def coarser_activations(model, bits, inputs):
    """Each convolution's result is rounded to this many bits of its range on the inputs."""
    probed, model = (onnx.ModelProto.FromString(model.SerializeToString()) for _ in range(2))
    names = [node.output[0] for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    del probed.graph.output[:], model.graph.node[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runs = run(probed, inputs)
    for node in probed.graph.node:
        model.graph.node.append(node)
        if (name := node.output[0]) in names:
            step = np.float32(np.ptp([one[name] for one in runs]) / 2**bits)
            model.graph.initializer.append(onnx.numpy_helper.from_array(step, f"{name}:step"))
            model.graph.node[-1].output[0] = f"{name}:exact"
            model.graph.node.extend(
                [
                    onnx.helper.make_node("Div", [f"{name}:exact", f"{name}:step"], [f"{name}:a"]),
                    onnx.helper.make_node("Round", [f"{name}:a"], [f"{name}:b"]),
                    onnx.helper.make_node("Mul", [f"{name}:b", f"{name}:step"], [name]),
                ]
            )
    return model


def degraded(model, unlabelled):
    inputs = pixels(unlabelled[:ESTIMATED_ON])
    images = [Image.fromarray(scene["image"]) for scene in unlabelled]
    plain = qopt.quantize(model, images, "tidl", precision="int8", effort="fast", **PIXELS)
    yield "qopt's 8 bits", plain.model
    for bits in (5, 4, 3):
        yield f"{bits}-bit weights", coarser_weights(model, bits)
    for bits in (7, 6, 5, 4, 3):
        yield f"{bits}-bit activations", coarser_activations(model, bits, inputs)


def estimates(head, model, others, unlabelled):
    """For each of the others: an estimate from each of several sets of inputs."""
    inputs = pixels(unlabelled)

    def answers(one):
        found = [tasks.decode(head, outputs)[0] for outputs in run(one, inputs)]
        return [found[at : at + ESTIMATED_ON] for at in range(0, len(found), ESTIMATED_ON)]

    before = answers(model)
    for other in others:
        pairs = zip(before, answers(other), strict=True)
        yield [tasks.estimated_share_kept(head, *pair) for pair in pairs]


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def measure(name, folder, steps):
    model, scenes = onnx.load(folder / f"{name}.onnx"), scenes_for(name, SCORED_ON, 1)
    unlabelled = scenes_for(name, ESTIMATED_ON * ESTIMATES, 2)
    head, folders = tasks.recognize(load(open_model(model))), write_labels(name, scenes, folder)
    files = sorted(folders[0].iterdir())
    labels = tasks.read_labels(folders[1], files, head) if name in DETECTORS else None
    scored = partial(real_score, name, scenes=scenes, head=head, labels=labels)
    exact = scored(model)
    row(name, "float", f"score {exact:.2f}", head.description)
    if name not in (*EMBEDDINGS, *DETECTORS):
        (own,) = qopt.evaluate(model, data=folders[0], labels=folders[1], **PIXELS).models
        row(name, "float", f"score {own.score:.2f}", "by qopt evaluate")
    if "estimate" in steps:
        others = dict(degraded(model, unlabelled))
        estimated = estimates(head, model, others.values(), unlabelled)
        for how, shares in zip(others, estimated, strict=True):
            kept = scored(others[how]) / exact
            spread = f"{np.mean(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
            row(name, how, f"keeps {kept:.1%}", f"estimate {spread}")
    for target in ("tidl", "rvc4", "hailo") if "default" in steps else ():
        images = [Image.fromarray(scene["image"]) for scene in unlabelled]
        result = qopt.quantize(model, images, target, **PIXELS)
        kept, report = scored(result.model) / exact, result.report
        claimed = f"estimate {report.score.kept:.1%}", f"{1 - report.wide.mac_share:.0%} in 8 bits"
        row(name, target, f"keeps {kept:.1%}", *claimed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--names", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--steps", nargs="*", default=["estimate", "default"])
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DeprecationWarning)
    for name in given.names:
        if not (given.folder / f"{name}.onnx").exists():
            train(TRAINED_AS.get(name, name), given.folder)
        measure(name, given.folder, given.steps)


if __name__ == "__main__":
    main()
