"""A fourth chip needs only a target folder and a package under qopt/vendors."""

import json
import sys

import numpy as np
import onnx
import pytest

import qopt
import qopt.vendors

PACKAGE = """
from dataclasses import replace

import numpy as np

from qopt.analysis.trace_files import TraceFormat, run_in_memory
from qopt.qgraph.layers import fused_layers
from qopt.reports import Risk
from qopt.targets.judge import Judge
from qopt.targets.survey import survey
from qopt.vendors.common.handover import MODEL, Written
from qopt.vendors.reports import FinishReport
from qopt.vendors.vendor import Vendor


class Dumps(TraceFormat):
    name = "acme"

    def read(self, folder, names_file):
        dumps = {file.stem: np.loadtxt(file) for file in sorted(folder.glob("*.acme"))}
        return run_in_memory(folder, dumps) if dumps else None


class Acme(Vendor):
    def trace_format(self):
        return Dumps()

    def review(self, report, graph, har, compiler):
        return replace(report, warnings=[Risk(rule="hot", message="", remedy="", nodes=[])])

    def write(self, handover, draft):
        draft.model(MODEL, handover.graph)
        layers = {
            "+".join(node.op for node in layer.nodes): handover.params[layer.results[0]].bits
            for layer in fused_layers(handover.graph, handover.target)
        }
        check = survey(Judge(handover.graph, handover.target))
        return Written(
            form="a list", check=check, commands=[], readme={}, plan=layers, float_models=[MODEL]
        )

    def finish(self, folder, plan, file):
        return FinishReport(ok=True, files=[], notes=[f"{file.read_text()} {plan}"], warnings=[])


VENDOR = Acme()
"""
RULES = '''
@accept
def conv(y=Conv(x, w, b, **rest)):
    """Any."""


@accept
def relu(y=Relu(x)):
    """Any."""
'''
DATA = np.random.default_rng(0).normal(size=(16, 3, 8, 8)).astype("float32")


def model(body, signature="(float[1,3,8,8] x) => (float[1,4,8,8] y)"):
    made = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}'
    )
    weights = np.random.default_rng(1).normal(size=(4, 3, 1, 1)).astype("float32")
    made.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return made


@pytest.fixture
def chip(tmp_path, monkeypatch):
    files = {
        "vendors/acme/__init__.py": PACKAGE,
        "vendors/acme/README.md.jinja": "This is {{ form }}.\n",
        "chip/accept.rules": RULES,
        "chip/target.toml": 'vendor = "acme"\n[quantization]\nfused = ["Conv Relu"]\n',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(
        qopt.vendors, "__path__", [*qopt.vendors.__path__, str(tmp_path / "vendors")]
    )
    yield tmp_path / "chip"
    sys.modules.pop("qopt.vendors.acme", None)


def test_a_new_vendor_checks_converts_and_finishes(chip, tmp_path):
    net, out = model("c = Conv(x, w) y = Relu(c)"), tmp_path / "out"
    assert [risk.rule for risk in qopt.check(net, chip).warnings] == ["hot"]
    assert qopt.convert(net, out, chip, data=DATA, analysis=False).ok
    assert (out / "README.md").read_text() == "This is a list.\n"
    assert json.loads((out / "qopt.json").read_text())["vendor"] == "acme"
    (tmp_path / "log").write_text("compiled")
    assert qopt.finish(out, tmp_path / "log").notes == ["compiled {'Conv+Relu': 8}"]
    with pytest.raises(qopt.QoptError, match="--deny is for tidl, and the target is chip"):
        qopt.export(net, tmp_path / "other", chip, deny="Conv")


def test_a_new_vendors_traces_are_compared(chip, tmp_path):
    for run, last in (("a", "3 4"), ("b", "3 -4")):
        (tmp_path / run).mkdir()
        (tmp_path / run / "first.acme").write_text("1 2")
        (tmp_path / run / "second.acme").write_text(last)
    report = qopt.traces(tmp_path / "a", tmp_path / "b")
    assert [layer.status for layer in report.layers] == ["identical", "departs"]
