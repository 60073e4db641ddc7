"""ONNX's own operator cases, with all inputs but the first made constant, must come out equal."""

import os
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from oracle import assert_close, run

import qopt

CHIPS = [(target.name, None) for target in qopt.list_targets()] + [("tidl", "10.0")]
RANDOM = ("bernoulli", "training_dropout", "random")
IS_THOROUGH = int(os.environ.get("QOPT_TEST_EFFORT", "1")) > 1


def with_constants(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given = dict(zip([info.name for info in model.graph.input], case.data_sets[0][0], strict=True))
    for info in list(model.graph.input)[1:]:
        if info.type.HasField("tensor_type"):
            value = given.pop(info.name)
            if not isinstance(value, onnx.TensorProto):
                value = onnx.numpy_helper.from_array(np.asarray(value))
            model.graph.initializer.append(value)
            model.graph.initializer[-1].name = info.name
            model.graph.input.remove(info)
    model.ir_version = max(model.ir_version, 4)
    return model, {k: np.asarray(v) if isinstance(v, np.generic) else v for k, v in given.items()}


@cache
def runnable_cases():
    """Those that onnxruntime runs, with its results: it is the oracle, not the case's own."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = []
    for case in cases:
        if any(word in case.name for word in RANDOM):
            continue
        model, feeds = with_constants(case)
        try:
            found.append((case.name, model, feeds, run(model, feeds)))
        except Exception:  # its errors share no base class
            continue
    return found


@pytest.mark.parametrize(("target", "sdk"), CHIPS)
def test_operator_cases_come_out_equal(target, sdk):
    failures, changed = {}, 0
    for number, (name, model, feeds, expected) in enumerate(runnable_cases()):
        # A function's expansion repeats a case in many nodes, so the chips take turns at those.
        is_anothers = "_expanded" in name and CHIPS[number // 2 % len(CHIPS)] != (target, sdk)
        if is_anothers and not IS_THOROUGH:
            continue
        try:
            result = qopt.rewrite(model, target, sdk=sdk, verify=False)
            onnx.checker.check_model(result.model)
            assert_close(run(result.model, feeds), expected)
            assert not [note for note in result.report.notes if "please report" in note]
            assert not result.report.dropped
            changed += any(not use.rule.endswith("_opset") for use in result.report.rules)
        except Exception as error:  # so that one run names every case that fails
            failures[name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
    assert len(runnable_cases()) > 1000
    assert changed > 200
