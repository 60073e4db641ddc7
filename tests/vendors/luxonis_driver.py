"""Give exported folders to Luxonis's own code, and print what it made of them as JSON.

Run by luxonis_checks.py with the Python of modelconverter's venv. SNPE's programs are stand-ins.
"""

import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import luxonis_offline  # noqa: F401

# isort: split
import depthai
import numpy as np
from luxonis_ml.nn_archive import Config as ArchiveConfig
from luxonis_ml.nn_archive import is_nn_archive
from modelconverter.__main__ import app
from modelconverter.cli.utils import resolve_output_dir
from modelconverter.platforms.rvc4 import exporter
from modelconverter.utils.config import Config
from modelconverter.utils.encodings import parse_encodings, validate_quantization_override_names


def converted(folder):
    os.chdir(folder)
    (stage,) = Config.get_config("modelconverter.yaml").stages.values()
    for entry in stage.inputs:
        entry.validate_input_contract()
    found = {"commands": {}}
    if Path("overrides.json").exists():
        encodings = parse_encodings(Path("overrides.json").read_text())
        validate_quantization_override_names(encodings, "model.onnx")
        found["encodings"] = [len(encodings.activation_encodings), len(encodings.param_encodings)]

    def snpe(arguments, **_):
        program, *rest = map(str, arguments)
        found["commands"][program] = rest
        if "--input_list" in rest:
            found["input_list"] = Path(rest[rest.index("--input_list") + 1]).read_text()

    job = exporter.RVC4Exporter(stage, folder.with_name(folder.name + "_converted"))
    with (
        mock.patch.object(job, "_subprocess_run", snpe),
        mock.patch.object(exporter, "subprocess_run", snpe),
    ):
        job.export()
    ArchiveConfig(**json.loads(Path("config.json").read_text()))
    found["is_archive"] = is_nn_archive("model.tar.xz")
    inputs = depthai.NNArchive("model.tar.xz").getConfig().model.inputs
    found["depthai_inputs"] = [[entry.name, entry.inputType.name] for entry in inputs]
    readme = Path("README.md").read_text()
    return found | {"sent": sent(readme), "arguments": arguments_of(readme)}


def arguments_of(readme):
    """What modelconverter's own parser makes of the README's command."""
    (line,) = re.findall(r"^modelconverter (.*)", readme, re.M)
    command, bound, _ = app.parse_args(line.split(), exit_on_error=False)
    given = bound.arguments
    written = resolve_output_dir(given["output_dir"]).parts[-2:]
    return [command.__name__, given["platform"].value, given["path"], given["to"], *written]


def sent(readme):
    """The tensors of the README's example, with a stand-in for the device's pipeline."""
    pipeline, values = mock.MagicMock(), np.float32([[1000, 2500]])
    for example in re.findall(r"```python\n(.*?)```", readme, re.S):
        exec(example, {"dai": depthai, "np": np, "pipeline": pipeline, "values": values})
    send = pipeline.create.return_value.inputs.__getitem__.return_value.createInputQueue.return_value.send
    return {
        name: [
            message.getTensorDatatype(name).name,
            message.getTensor(name, False).ravel().tolist(),
        ]
        for (message,), _ in send.call_args_list
        for name in message.getAllLayerNames()
    }


if __name__ == "__main__":
    answer, answers = Path(sys.argv[1]), {}
    for folder in map(Path, sys.argv[2:]):
        try:
            answers[folder.name] = converted(folder)
        except (Exception, SystemExit) as error:
            answers[folder.name] = {"error": repr(error)}
    answer.write_text(json.dumps(answers))
