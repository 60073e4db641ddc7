"""A stand-in for TI's build of onnxruntime, and an exported folder's script that runs on it."""

import importlib.util
import os
import re
import sys
import types
from pathlib import Path

from oracle import onnxruntime

PROTOTXT = "advanced_options:quant_params_proto_path"
META_ARCH = "object_detection:meta_layers_names_list"


class StandIn(types.SimpleNamespace):
    """onnxruntime with TI's two providers, as TI's documents describe them. Results are 1% off."""

    def __init__(self, traces):
        super().__init__(
            **{
                key: getattr(onnxruntime, key)
                for key in ("SessionOptions", "GraphOptimizationLevel")
            }
        )
        self.traces, self.opened, self.starts = traces, [], True
        self.alter = lambda result: 1.01 * result

    def get_available_providers(self):
        return ["TIDLCompilationProvider", "TIDLExecutionProvider", "CPUExecutionProvider"]

    def InferenceSession(self, path, settings, providers, provider_options=None):
        is_off = settings.graph_optimization_level == self.GraphOptimizationLevel.ORT_DISABLE_ALL
        assert is_off != (Path(path).parent.name == "model")  # TI's demo apps leave it on
        cpu = onnxruntime.InferenceSession(path, settings)
        if provider_options is None:
            return cpu
        given, frames = dict(provider_options[0]), []
        for side in ("input", "output"):
            assert settings.get_session_config_entry(f"session.disable_{side}_validation") == "1"
        paths = [value for value in given.values() if str(value).startswith("/")]
        assert all(re.fullmatch(r"[\w/.-]+", os.path.realpath(path)) for path in [*paths, "."])
        if "Compilation" in providers[0]:
            assert not any(Path(given["artifacts_folder"]).iterdir())
            assert META_ARCH not in given or Path(given[META_ARCH]).read_text()
            if PROTOTXT in given:
                Path(given[PROTOTXT]).touch()
        else:
            assert (Path(given["artifacts_folder"]) / "subgraph_0_tidl_net.bin").exists()
        self.opened.append((Path(path).name, providers[0], given))

        def run(names, feeds):
            frames.append(feeds)
            artifacts = Path(given["artifacts_folder"])
            if (
                "Compilation" in providers[0]
                and len(frames) == given["advanced_options:calibration_frames"]
            ):
                (artifacts / "tempDir").mkdir()
                (artifacts / "subgraph_0_tidl_net.bin").touch()
                (artifacts / "tempDir/subgraph_0_tidl_net.bin.layer_info.txt").touch()
            if given.get("debug_level", 0) >= 3:
                (self.traces / "tidl_trace_subgraph_0_0001.y").write_text(str(len(frames)))
            return [self.alter(result)[None, None] for result in cpu.run(names, feeds)]

        return types.SimpleNamespace(
            run=run,
            get_outputs=cpu.get_outputs,
            disable_fallback=list,
            get_providers=lambda: providers[not self.starts :],
        )


def script_of(folder, traces, monkeypatch):
    spec = importlib.util.spec_from_file_location("tidl", folder / "tidl.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.TRACES = traces
    monkeypatch.setitem(sys.modules, "tidl", script)
    monkeypatch.setitem(sys.modules, "onnxruntime", StandIn(traces))
    importlib.import_module("rich.console")  # it keeps the environment that it first sees
    monkeypatch.setattr(script.os, "environ", {"TIDL_TOOLS_PATH": "/tools"})
    return script, sys.modules["onnxruntime"]
