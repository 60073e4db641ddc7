#!/usr/bin/env python3
"""Save what TIDL made of this folder's model, for `qopt confirm`.

Run it after `tidl.py compile`, on the PC or on the board. Options that are not listed here go to
tidl.py, so give the ones that you compiled with.
Exit status: 0 done, 1 TIDL failed and that was saved, 2 something is missing or wrong.
"""

from __future__ import annotations

from qopt.vendors.common.recorder import HERE, Recording, common_arguments, fail, recording, spread

# isort: split
import argparse
import platform
import statistics
import time
from pathlib import Path
from typing import Any

from qopt.vendors.ti import script as tidl

COMPILER_FILES = ("allowedNode.txt", "tempDir/graphvizInfo.txt", "tempDir/*_tidl_net/*.csv")
WITH_FLOATS = 4  # the debug_level at which TIDL dumps each layer as real numbers too


def run_inputs(record: Recording, npu: Any, feeds: list[Any], on_board: bool) -> None:
    names, seconds = [output.name for output in npu.get_outputs()], []
    for feed in feeds:
        start = time.perf_counter()
        outputs = npu.run(names, feed)
        seconds.append(time.perf_counter() - start)
        record.add_run(feed, {name: outputs[index] for index, name in enumerate(names)})
    # The first run also sets the network up, and an emulation's time says nothing.
    if on_board and seconds[1:]:
        record.about["milliseconds"] = 1000 * statistics.median(seconds[1:])


def save_traces(record: Recording, model: Path, options: dict[str, Any], feed: Any) -> None:
    before = tidl.trace_files()
    with tidl.on_tidl(model, {**options, "debug_level": WITH_FLOATS}) as npu:
        npu.run(None, feed)
    if not (new := tidl.new_traces(before)):
        raise FileNotFoundError(f"TIDL wrote no traces to {tidl.TRACES}")
    for path in (*new, *Path(options["artifacts_folder"]).rglob("*layer_info.txt")):
        record.add_file("traces/" + path.name, path.read_bytes())
    for path in new:
        path.unlink()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    common_arguments(parser, data="a folder such as calibration/")
    given, others = parser.parse_known_args(argv)
    of_tidl = tidl.arguments(["run", *others])
    if of_tidl.app:
        fail("the demo apps' model is not the one that qopt predicted; compile without --app")
    settings = tidl.read_settings()
    options = tidl.provider_options(settings, of_tidl)
    artifacts = Path(options["artifacts_folder"])
    if not artifacts.is_dir():
        fail(f"there is no {artifacts}; run `tidl.py compile` with the same options first")
    files = tidl.frame_files(given.data or HERE / "calibration")
    feeds = [tidl.frame(files[i], settings["inputs"]) for i in spread(len(files), given.inputs)]
    model = HERE / settings["model" if options.get(tidl.PREQUANTIZED) else "float_model"]
    on_board = platform.machine() == "aarch64"
    where = "on the board" if on_board else "in emulation"
    with recording(given, f"TIDL {where} (artifacts/{artifacts.name})") as record:
        for path in (path for pattern in COMPILER_FILES for path in artifacts.glob(pattern)):
            record.add_file(path.relative_to(artifacts).as_posix(), path.read_bytes())
        with tidl.on_tidl(model, options) as npu:
            run_inputs(record, npu, feeds, on_board)
        if given.layers:
            with record.optional("the layers"):
                save_traces(record, model, options, feeds[0])


if __name__ == "__main__":
    main()
