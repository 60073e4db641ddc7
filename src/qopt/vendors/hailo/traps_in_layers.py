"""Traps in what a script names: its commands, its layers, and its NMS file."""

import difflib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from qopt.errors import QoptError, unknown_name
from qopt.files import read_text
from qopt.graph.core import Graph
from qopt.vendors.hailo.alls import Command, Term
from qopt.vendors.hailo.network import Layer, without_net
from qopt.vendors.reports import ERROR, NOTE, WARNING, ScriptFinding

# Those in the scripts of Model Zoo 1.0 to 5.2, and two more from the user guide.
_COMMANDS = """
    allocator_param bucket buffer_calc_param buffers change_output_activation compilation_param
    concat context context_switch_param convert_to_dense ddr defuse defuse_block feature_splitter
    format_conversion hef_param input_conversion join l4_portal logits_layer merge
    model_optimization_config model_optimization_flavor mux_demux network_group nms_postprocess
    normalization optimize_buffers output_layer output_mux performance_param place platform_param
    portal post_quantization_optimization pre_quantization_optimization quantization_param
    remove_node resize resize_input resources_param set_seed shape_splitter shortcut
    spatial_reshape_flow_params transpose transpose_concat yuv_to_rgb
""".split()  # noqa: SIM905
_ADD_A_LAYER = ("normalization", "input_conversion", "shortcut")
# The arguments that name layers. The compiler's own commands name layers that no .har has yet.
_LAYER_ARGUMENTS = {
    "quantization_param": slice(0, 1),
    "change_output_activation": slice(0, -1),
    "input_conversion": slice(0, -1),
    "normalization": slice(2, 3),
    "shortcut": slice(0, 2),
}
_LAYER_OPTIONS = ("layers", "loss_layer_names")
_LAYER_NAME = re.compile(r"([\w*-][\w*.-]*/)?[\w*?!\[\]-]+", re.ASCII)
_PATTERN = re.compile(r"[*?\[]")
_VARIABLE = re.compile(r"\$\{?\w+\}?")
_MOST_SUGGESTED = 20
_FIND_IN_HAR = "--har finds the layer for an ONNX name"
_TAKE_FROM_HAR = "the numbers differ from one export to the next; take them from the .har"


def command_traps(commands: list[Command]) -> Iterator[ScriptFinding]:
    for command in commands:
        name = command.name.rpartition(".")[2]
        if command.spare_bracket:
            message = "this command ends in one ) too many, as one that the Model Zoo shipped did"
            yield ScriptFinding("spare_bracket", command.line, NOTE, message, "remove it")
        if name not in _COMMANDS:
            close = difflib.get_close_matches(name[:100], _COMMANDS, n=1, cutoff=0.8)
            yield ScriptFinding(
                "unknown_command",
                command.line,
                WARNING if close else NOTE,
                f"qopt does not know the command {name[:100]!r}",
                f"did you mean {close[0]}?" if close else "look it up in Hailo's user guide",
            )
        elif name in _ADD_A_LAYER and not command.results:
            message = f"{name} adds a layer, which needs a name"
            yield ScriptFinding(
                "unnamed_layer", command.line, ERROR, message, f"write {name}1 = {name}(...)"
            )


def _selections(command: Command) -> Iterator[Term]:
    terms = command.arguments[_LAYER_ARGUMENTS.get(command.name, slice(0))]
    terms += [command.options[key] for key in _LAYER_OPTIONS if key in command.options]
    return (leaf for term in terms for leaf in term.leaves())


def _is_known(name: str, known: set[str]) -> bool:
    """Optimization splits a layer into parts that bear its name, as in reduce_max_softmax1."""
    if _PATTERN.search(name):
        return bool(fnmatch.filter(known, name))
    words = name.split("_")[:16]
    spans = ((start, end) for end in range(len(words) + 1) for start in range(end))
    return name in known or any("_".join(words[start:end]) in known for start, end in spans)


def layer_traps(
    commands: list[Command], layers: dict[str, Layer] | None, graph: Graph | None
) -> Iterator[ScriptFinding]:
    full = {*(layers or ()), *(name for command in commands for name in command.results)}
    known, nets = set(map(without_net, full)), {name.rpartition("/")[0] for name in full}
    parsed = (layers or {}).values()
    by_node = {node: without_net(layer.name) for layer in parsed for node in layer.original_names}
    producers = {v.name: node.name for node in graph or () for v in node.results}
    unchecked, suggested = 0, 0
    for command in commands:
        for term in _selections(command):
            (net, _, name), line = term.text.rpartition("/"), command.line
            is_in_net = not net or net in nets or "*" in net
            if layers is not None and is_in_net and _is_known(name, known):
                continue
            from_onnx = by_node.get(term.text) or by_node.get(producers.get(term.text, ""))
            if from_onnx or not _LAYER_NAME.fullmatch(term.text):
                fix = f"write {from_onnx}" if from_onnx else _FIND_IN_HAR
                message = f"{term.text[:200]!r} is no name of Hailo's, which look like conv7"
                yield ScriptFinding("onnx_name", line, ERROR, message, fix)
            elif layers is not None:
                suggested += 1
                may_suggest = suggested <= _MOST_SUGGESTED
                hint = unknown_name("layer", name[:100], known).help if may_suggest else None
                message = f"the network has no layer {term.text[:200]!r}"
                yield ScriptFinding("unknown_layer", line, ERROR, message, hint or _TAKE_FROM_HAR)
            else:
                unchecked += not _PATTERN.search(name) and name not in known
    if unchecked:
        message = f"the names of layers were not checked ({unchecked:,} of them)"
        yield ScriptFinding("layers_unchecked", 0, NOTE, message, "add --har with the parsed model")


def nms_traps(
    commands: list[Command], folder: Path, layers: dict[str, Layer] | None
) -> Iterator[ScriptFinding]:
    for command in (command for command in commands if command.name == "nms_postprocess"):
        words = [term.text for term in command.arguments if term.kind == "word"]
        is_yolov8 = "yolov8" in (*words, command.word("meta_arch"))
        if is_yolov8 and command.word("engine") in ("nn_core", "auto"):
            message = "meta_arch=yolov8 is documented for the host only"
            yield ScriptFinding("nms_engine", command.line, WARNING, message, "write engine=cpu")
        paths = [term.text for term in command.arguments[:1] if term.kind == "text"]
        for name in filter(None, [*paths, command.word("config_path")]):
            yield from _nms_file_traps(command.line, folder, os.path.expandvars(name), layers)


def _nms_file_traps(
    line: int, folder: Path, name: str, layers: dict[str, Layer] | None
) -> Iterator[ScriptFinding]:
    if unset := _VARIABLE.search(name):
        message = f"the NMS file was not checked, since {unset[0][:100]} is not set here"
        yield ScriptFinding("nms_unchecked", line, NOTE, message, "set that variable")
        return
    path, above = folder / name, folder / ".." / name
    if name.startswith("../") and not os.path.exists(path) and os.path.exists(above):
        # Some scripts of every Model Zoo since 2.14 are written so.
        message = "the NMS file lies one folder higher than this path says"
        yield ScriptFinding("nms_path", line, NOTE, message, "if it is not found, add one more ../")
        path = above
    if problem := _nms_problem(path, layers):
        yield ScriptFinding("nms_file", line, WARNING, *problem)


def _nms_problem(path: Path, layers: dict[str, Layer] | None) -> tuple[str, str] | None:
    try:
        decoders = json.loads(read_text(path)).get("bbox_decoders", [])
        named = (
            name for entry in decoders for key, name in entry.items() if key.endswith("_layer")
        )
        bare = [without_net(name) for name in named if name]
    except QoptError as error:
        return error.message, "the path counts from the script's folder"
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        return f"{path} is no NMS configuration: {error}", "fix its JSON"
    known, fix = set(map(without_net, layers or ())), "take the names from the .har"
    for name in (name for name in bare if layers is not None and name not in known):
        return f"{path} names the layer {name!r}, which the network lacks", fix
    return None
