"""Traps in a script's optimization level and in the algorithms that it runs."""

from collections.abc import Iterator

from qopt.graph.core import Graph
from qopt.vendors.hailo import levels
from qopt.vendors.hailo.alls import Command
from qopt.vendors.reports import ERROR, NOTE, WARNING, ScriptFinding

_ADAROUND, _FINETUNE = "adaround", "finetune"
_WHOLE_NUMBERS = ("batch_size", "calibset_size", "dataset_size", "epochs")
_TOPS = {"optimization_level": len(levels.LEVELS) - 1, "compression_level": 5}
_WITHOUT_OPTIMIZATION = "-100"  # a level that some published scripts use
_USUAL_BATCH = 8  # the Model Zoo's; a smaller one is an attempt to save memory
_IN_WORDS = {_ADAROUND: "AdaRound", _FINETUNE: "fine-tuning"}


def _merged(commands: list[Command], name: str, subject: str = "") -> Command:
    """Its line is 0 if there is no such command."""
    merged = Command(0, name)
    for command in commands:
        if command.name == name and command.subject == subject:
            merged.line = command.line
            merged.options |= command.options
    return merged


def training_traps(
    commands: list[Command], images: int | None, graph: Graph | None
) -> Iterator[ScriptFinding]:
    flavor = _merged(commands, "model_optimization_flavor")
    calibration = _merged(commands, "model_optimization_config", "calibration")
    own = {name: _merged(commands, "post_quantization_optimization", name) for name in _IN_WORDS}
    yield from _number_traps([flavor, calibration, *own.values()])
    number = flavor.whole("optimization_level")
    level = levels.LEVELS[number] if number is not None and number < len(levels.LEVELS) else None
    running = {
        name: command
        for name, command in own.items()
        if command.word("policy") == "enabled"
        or (level and level.algorithm == name and command.word("policy") != "disabled")
    }
    yield from _conflicts(flavor, level, own, running)
    calibrated = calibration.whole("calibset_size")
    if images and calibrated and images < calibrated:
        yield ScriptFinding(
            "too_few_images",
            calibration.line,
            WARNING,
            f"the calibration asks for {calibrated:,} images, and there are {images:,}",
            f"set calibset_size={images}",
        )
    for name, command in running.items():
        usual = level.images if level and level.algorithm == name else levels.MOST_IMAGES
        wanted, line = command.whole("dataset_size") or usual, command.line or flavor.line
        yield from _image_traps(name, line, wanted, images, calibrated)
        if name == _ADAROUND:
            yield from _adaround_traps(
                command, line, calibration, min(wanted, images or wanted), graph
            )


def _number_traps(commands: list[Command]) -> Iterator[ScriptFinding]:
    for command in commands:
        for key in (key for key in command.options if key in (*_WHOLE_NUMBERS, *_TOPS)):
            number, top = command.whole(key), _TOPS.get(key)
            fine = number is not None and (number > 0 if top is None else number <= top)
            is_off = (key, command.word(key)) == ("optimization_level", _WITHOUT_OPTIMIZATION)
            if not fine and not is_off:
                bounds = "above 0" if top is None else f"from 0 to {top}"
                message = f"{key} cannot be {command.word(key)!r}"
                yield ScriptFinding(
                    "bad_number", command.line, ERROR, message, f"give a whole number {bounds}"
                )


def _conflicts(
    flavor: Command,
    level: levels.Level | None,
    own: dict[str, Command],
    running: dict[str, Command],
) -> Iterator[ScriptFinding]:
    adaround, finetune = own[_ADAROUND], own[_FINETUNE]
    by_level = level.algorithm if level else ""
    if len(running) == 2:
        cause = ""
        if level and by_level in own:
            cause = f"level {level.number} runs {_IN_WORDS[by_level]} by itself, and "
        yield ScriptFinding(
            "adaround_with_finetune",
            adaround.line if by_level == _FINETUNE else finetune.line,
            WARNING,
            f"{cause}the script has AdaRound and fine-tuning both on. Hailo's levels run one or "
            "the other, and no script of its Model Zoo enables both",
            "keep level 3 or 4 without a finetune line, or level 2 without an adaround line",
        )
    if by_level == _ADAROUND and not running:
        yield ScriptFinding(
            "adaround_disabled",
            adaround.line,
            WARNING,
            "levels 3 and 4 replace fine-tuning with AdaRound, and without it are weaker than 2",
            "set optimization_level=2",
        )
    if finetune.line and "policy" not in finetune.options:
        # The compilers that did without one had no levels either.
        message = "finetune needs a policy, except in the compilers of Model Zoo 1.3 and before"
        severity = ERROR if flavor.line else NOTE
        yield ScriptFinding("no_policy", finetune.line, severity, message, "add policy=enabled")
    compression = flavor.whole("compression_level")
    if _ADAROUND in running and by_level != _ADAROUND and adaround.word("mode") != "train_all":
        yield ScriptFinding(
            "adaround_trains_4_bits",
            adaround.line,
            WARNING if compression == 0 else NOTE,
            "enabled by hand, AdaRound is reported to train only the layers with 4-bit weights",
            "add mode=train_all",
        )
    if level and level.number > 1 and "compression_level" not in flavor.options:
        yield ScriptFinding(
            "default_compression",
            flavor.line,
            NOTE,
            "above level 1, a model of over 20M parameters gets a fifth of its weights in 4 bits",
            "add compression_level=0, unless you want that",
        )


def _image_traps(
    name: str, line: int, wanted: int, images: int | None, calibrated: int | None
) -> Iterator[ScriptFinding]:
    takes = f"{_IN_WORDS[name]} takes {wanted:,} images here"
    if images is None:
        apart = ", whatever calibset_size says" if calibrated and calibrated < wanted else ""
        yield ScriptFinding(
            "images_needed", line, NOTE, takes + apart, "--images checks that you have them"
        )
    elif images < wanted:
        lower = ", or take level 3, which needs 256" if name == _ADAROUND and images >= 256 else ""
        yield ScriptFinding(
            "too_few_images",
            line,
            WARNING,
            f"{takes}, and there are {images:,}",
            f"add images, or set dataset_size={images} in post_quantization_optimization({name}, "
            f"policy=enabled){lower}",
        )


def _adaround_traps(
    adaround: Command, line: int, calibration: Command, images: int, graph: Graph | None
) -> Iterator[ScriptFinding]:
    if (batch := calibration.whole("batch_size")) and "batch_size" not in adaround.options:
        yield ScriptFinding(
            "adaround_batch_size",
            calibration.line,
            WARNING if batch < _USUAL_BATCH else NOTE,
            "this batch_size is the calibration's and does not reach AdaRound, which is reported "
            "to run out of memory in spite of it",
            f"write post_quantization_optimization(adaround, policy=enabled, batch_size={batch})",
        )
    disk = "One user's YOLO11m at 1024x1024 asked for 189 GB of disk"
    if graph is not None and all(value.is_fixed for value in graph.inputs):
        disk += f"; as a rough guide, that scales to {levels.adaround_disk(graph, images)} here"
    yield ScriptFinding(
        "adaround_cost",
        line,
        NOTE,
        f"AdaRound needs a GPU, NVIDIA DALI, and hours to days. {disk}",
        "on a small machine fall back to level 2, and without a GPU to 0",
    )
