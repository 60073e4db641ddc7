"""Options that several commands share, and how their text becomes the API's arguments."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from qopt.errors import QoptError

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Function], Function]
_DASH_OR_DOTS = re.compile(r"(?<=\d)(\.\.|-)")  # between two numbers; a sign follows no digit


def _together(*decorators: Callable[[Any], Any]) -> Decorator[Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _parts(text: str, separators: str) -> list[str]:
    return [part for part in re.split(rf"[\s{separators}]+", text.strip().strip("[]()")) if part]


def _shapes(_: Any, __: Any, given: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for text in given:
        # Also as trtexec and onnxsim (NAME:1x3) or OpenVINO (NAME[1,3]) spell it.
        mark = next((mark for mark in "=[:" if mark in text), "=")
        name, _, sizes = text.rpartition(mark)
        name, parts = name.removesuffix(":").strip(), _parts(sizes, ",xX\u00d7")
        if not parts or not all(part.isdecimal() for part in parts):
            raise QoptError(
                f"cannot read --shape {text!r}",
                "write it as NAME=1,3,224,224; `qopt check MODEL` names the inputs that need it",
            )
        shapes[name] = [int(part) for part in parts]
    return shapes


def _per_input(
    option: str,
    given: tuple[str, ...],
    read: Callable[[str], Any],
    split: Callable[[str], tuple[str, str, str]] = lambda text: text.rpartition("="),
) -> Any:
    """One value for every input, or a dict by input name."""
    named = {name: read(text) for name, _, text in map(split, given)}
    if len(named) < len(given) or ("" in named and len(named) > 1):
        raise QoptError(
            f"--{option} is given twice", f"give it once, or as --{option} NAME=... for each input"
        )
    return named.get("", named or None)


def _numbers(_: Any, option: click.Parameter, given: tuple[str, ...]) -> Any:
    def read(text: str) -> Any:
        try:
            return [float(part) for part in _parts(text, ",;")]
        except ValueError:
            return text  # a preset, or a mistake that the API explains

    return _per_input(str(option.name), given, read)


def _data(_: Any, __: Any, given: tuple[str, ...]) -> Any:
    if len(given) == 1 and os.path.exists(given[0]):
        return given[0]  # even with = in its name
    return _per_input("data", given, os.path.expanduser, _name_and_path)


def _name_and_path(text: str) -> tuple[str, str, str]:
    """Either may hold an =, so the longest path that exists wins."""
    splits = [(text[: m.start()], "=", text[m.end() :]) for m in re.finditer("=", text)]
    existing = (split for split in splits if os.path.exists(os.path.expanduser(split[2])))
    return next(existing, splits[0] if splits else ("", "", text))


def _ranges(_: Any, __: Any, given: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in given:
        name, _, span = text.rpartition("=")
        try:
            low, high = map(float, _parts(_DASH_OR_DOTS.sub(":", span), ":,"))
        except ValueError:
            name = ""
        if not name:
            raise QoptError(f"cannot read --range {text!r}", "write it as NAME=0:255")
        ranges[name] = low, high
    return ranges


def _precision(_: Any, __: Any, given: tuple[str, ...]) -> dict[str, str]:
    """The one without a name has the empty one."""
    kinds: dict[str, str] = {}
    for name, _, kind in (text.rpartition("=") for text in given):
        if kinds.setdefault(name, kind) != kind:
            raise QoptError(
                f"--precision is given twice for {repr(name) if name else 'the whole model'}",
                "give it once, and as --precision NAME=int16 for each tensor that differs",
            )
    return kinds


def _precision_option(help: str) -> Decorator[Any]:
    return click.option(
        "--precision", multiple=True, callback=_precision, metavar="[NAME=]P", help=help
    )


def _decibels(_: Any, option: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else float(text.strip().lower().removesuffix("db"))
    except ValueError:
        raise QoptError(f"cannot read {option.opts[0]} {text!r}", "write it as 25") from None


def _share(_: Any, option: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else float(text.rstrip("% ")) / (100 if "%" in text else 1)
    except ValueError:
        raise QoptError(
            f"cannot read {option.opts[0]} {text!r}", "write it as 0.2 or 20%"
        ) from None


def share(flag: str, help: str) -> Decorator[Any]:
    return click.option(flag, callback=_share, metavar="SHARE", help=help)


def _anchors(_: Any, __: Any, given: tuple[str, ...]) -> list[list[list[float]]] | None:
    levels = []
    for text in given:
        try:
            sides = [float(part) for part in _parts(text, ",;xX\u00d7")]
            levels.append([[w, h] for w, h in zip(sides[::2], sides[1::2], strict=True)])
        except ValueError:
            raise QoptError(
                f"cannot read --anchors {text!r}", "write one stride's as 10x13,16x30,33x23"
            ) from None
    return levels or None


def names(_: Any, __: Any, given: tuple[str, ...]) -> list[str]:
    return [name for text in given for name in _parts(text, ",")]


def switch_off(name: str, help: str) -> Decorator[Any]:
    """The flag --no-NAME, for an argument that is otherwise true."""
    return click.option(
        f"--no-{name}", name, is_flag=True, callback=lambda _, __, given: not given, help=help
    )


as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print the report as one JSON object."
)
shape = click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_shapes,
    metavar="NAME=1,3,H,W",
    help="Give an input a fixed shape, which NPUs need.",
)
arithmetic = click.option(
    "--arithmetic",
    metavar="P",
    help="The integer arithmetic to simulate: onnx, tflite, or one from `qopt targets`.  "
    "[default: the target's, or else onnx]",
)
threads = click.option(
    "--threads",
    type=int,
    metavar="N",
    help="The number of threads; it changes no result.  [default: all cores, up to 8]",
)
rule_files = click.option(
    "--rules", multiple=True, metavar="PATH", help="Add your own rule file, or a folder of them."
)
target = _together(
    click.option(
        "--target",
        "-t",
        metavar="T",
        help="The NPU: a name from `qopt targets`, or a target folder. qopt's own models remember "
        "it.",
    ),
    click.option("--sdk", metavar="VERSION", help="The version of the vendor's SDK on your board."),
    click.option(
        "--soc", metavar="NAME", help="The chip. Without --sdk, qopt assumes its newest stock SDK."
    ),
)
head = _together(
    click.option(
        "--task",
        metavar="TASK",
        help="What the model does, such as detection, if qopt does not recognise it.",
    ),
    click.option(
        "--class-names",
        metavar="FILE",
        help="The names of the classes, or a text model's characters, if the model lacks them.",
    ),
    click.option(
        "--anchors",
        multiple=True,
        callback=_anchors,
        metavar="WxH,WxH,...",
        help="The anchors, if the detector lacks them. Repeat it for each stride, the finest "
        "first.",
    ),
)
labels = click.option(
    "--labels",
    metavar="PATH",
    help="The right answers: COCO JSON, data.yaml, YOLO or VOC files, class folders, CSV or masks.",
)
_pixels = _together(
    click.option(
        "--mean",
        multiple=True,
        callback=_numbers,
        metavar="[NAME=]M,M,M",
        help="Subtract this from pixels of 0 to 255. `imagenet` stands for the usual values.",
    ),
    click.option(
        "--std",
        multiple=True,
        callback=_numbers,
        metavar="[NAME=]S,S,S",
        help="Then divide by this, such as 255 or `imagenet`.",
    ),
    click.option(
        "--swap-rb", is_flag=True, help="Swap red and blue first, for a model that takes BGR."
    ),
)


def _source(purpose: str, required: bool) -> Decorator[Any]:
    return click.option(
        "--data",
        multiple=True,
        required=required,
        callback=_data,
        metavar="[NAME=]PATH",
        help=f"{purpose}: images, a video, .npy, .npz or raw files, a folder or a .txt list.",
    )


data = _together(_source("Verify on these inputs, not random ones", required=False), _pixels)
_resizing = click.option(
    "--resize",
    multiple=True,
    callback=lambda _, __, given: _per_input("resize", given, str),
    metavar="[NAME=]HOW",
    help="Size the images by stretch, crop[:SHARE] or letterbox[:GREY].  [default: stretch]",
)
required_data = _together(_source("The inputs", required=True), _pixels, _resizing)
calibration = _together(
    _source("100 or more typical inputs", required=False),
    _pixels,
    _resizing,
    click.option(
        "--range",
        "ranges",
        multiple=True,
        callback=_ranges,
        metavar="NAME=LO:HI",
        help="Calibrate an input on noise in this range, to test only compilation and speed.",
    ),
    share("--keep", "Use 16 bits where needed to keep this share of the score.  [default: 97%]"),
    labels,
    click.option(
        "--effort",
        default="fast",
        metavar="E",
        help="plain (min-max ranges), fast, or best (always fits the weights).  [default: fast]",
    ),
    click.option(
        "--method",
        metavar="M",
        help="Choose the ranges by least error, percentile or minmax.  [default: error]",
    ),
    _precision_option(
        "Use int8, int16 or fp16 for all tensors that are not named, or for this tensor, node "
        "or input. An input stands for all that it alone feeds.",
    ),
    share(
        "--max-16bit",
        "Use 16 bits where they help most, for at most this share of the tensors and of the "
        "multiply-accumulates.",
    ),
    click.option(
        "--min-sqnr",
        callback=_decibels,
        metavar="DB",
        help="Use 16 bits where needed to give every output this signal-to-noise ratio.",
    ),
    click.option(
        "--decode-on-npu",
        is_flag=True,
        help="Quantize a detector's decoding too. By default the host runs it in float.",
    ),
    click.option(
        "--chosen-16bit",
        multiple=True,
        metavar="TENSOR",
        help="For recipes: skip the search, and use 16 bits for this tensor.",
    ),
    click.option(
        "--chosen-weights",
        metavar="W",
        help="For recipes: skip the search, and use the `fitted` or the `nearest` weights.",
    ),
)
optional_data = _together(
    _source("Calibration inputs for the vendor's tool", required=False), _pixels, _resizing
)
float_precision = _precision_option(
    "Have the vendor's tool use int8, int16 or fp16 for a float model, or one tensor.",
)
handover = _together(
    click.option(
        "--deny",
        multiple=True,
        metavar="NAME",
        help="Keep this node, or every node of this operator, on the CPU.",
    ),
    switch_off("nms", "Leave a detector's decoding to the host, not to the vendor's decoder."),
    share("--score-threshold", "Drop detections below this score.  [default: the vendor's]"),
    share(
        "--iou-threshold",
        "Drop the weaker of two boxes that overlap by more.  [default: the vendor's]",
    ),
    click.option(
        "--max-detections",
        type=int,
        metavar="N",
        help="Keep at most N boxes.  [default: the vendor's]",
    ),
)
