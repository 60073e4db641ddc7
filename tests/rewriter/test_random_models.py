"""Whatever rules do to seeded random models, onnxruntime must give the same results."""

import os

import numpy as np
import onnx
import pytest
from oracle import feeds_for, fired, rewritten, run
from random_models import FAMILIES, random_model, varied_example

import qopt
from qopt.graph.load import load
from qopt.graph.source import Source
from qopt.rulelang.examples import examples
from qopt.rulelang.library import shipped_rules

# A longer search than CI's: QOPT_TEST_EFFORT=20 make test
EFFORT = int(os.environ.get("QOPT_TEST_EFFORT", "1"))
TIDL = [
    ("tidl", sdk, soc) for sdk, soc in [("11.0", "AM68A"), ("10.1", "AM62A"), ("11.2", "AM67A")]
]
OTHERS = [(target.name, None, None) for target in qopt.list_targets() if target.name != "tidl"]
CHIPS = [*TIDL, ("tidl", "10.0", "TDA4VM"), *OTHERS]
EXACT_RULES = [rule for rule in shipped_rules() if rule.kind != "approximate"]


def checked(model):
    """The model with typed outputs, or None if it is invalid or its results are not all numbers."""
    try:
        typed = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        onnx.checker.check_model(typed)
        results = run(typed, feeds_for(typed))
    except Exception:  # the checker's and onnxruntime's errors share no base class
        return None
    declared = [[d.dim_value for d in o.type.tensor_type.shape.dim] for o in typed.graph.output]
    agree = all(
        len(dims) == result.ndim
        and all(d in (0, n) for d, n in zip(dims, result.shape, strict=True))
        for dims, result in zip(declared, results, strict=True)
    )
    sound = all(r.size and np.abs(r.astype(np.float64)).max() < 1e31 for r in results)
    del typed.graph.value_info[:]
    return typed if agree and sound else None


def settled(model, *chip, **options):
    try:
        result = rewritten(model, chip[0], sdk=chip[1], soc=chip[2], **options)
        assert options or qopt.rewrite(result.model, verify=False).model == result.model
    except Exception as error:
        error.add_note(f"on {chip}:\n{onnx.printer.to_text(model)[:3000]}")
        raise
    return result


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_operators_come_out_equal(family):
    whole = []
    for seed in range(36 * EFFORT):
        if model := checked(random_model(family, seed)):
            chip = CHIPS[seed % len(CHIPS)]
            result = settled(model, *chip)
            whole += [all(map(is_excused, result.report.after.cpu_nodes))] * (chip in TIDL)
    assert len(whole) >= 8
    assert np.mean(whole) >= 0.75


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_inferred_shapes_are_those_that_onnxruntime_gives(family):
    known = 0
    for seed in range(60 * EFFORT):
        model = random_model(family, seed)
        try:
            results = run(model, feeds_for(model))
        except Exception:  # its errors share no base class
            continue
        for value, result in zip(load(Source(model)).outputs, results, strict=True):
            assert value.shape == result.shape or not value.is_fixed, seed
            known += value.is_fixed
    assert known >= 40


def is_excused(node):
    """Rejected for its place in the partition, which no rule for one operator can help."""
    return node.rule is None and "subgraph" in node.needs


@pytest.mark.parametrize("rule", EXACT_RULES, ids=lambda rule: rule.name)
def test_rule_stays_right_when_its_examples_change(rule):
    firings = 0
    for number, example in enumerate(examples(rule)):
        for seed in range(5 * EFFORT):
            if model := checked(varied_example(rule, example, seed and 100 * number + seed)):
                result = settled(model, *CHIPS[seed % len(CHIPS)], enable=rule.name)
                firings += rule.name in fired(result)
    assert firings
