"""Whatever a rule file holds, qopt answers with a result or a QoptError."""

import os
import random
import re

import pytest
from oracle import model

import qopt
from qopt.graph.load import load
from qopt.graph.source import Source
from qopt.rewriter.sweep import Runaway, Sweep
from qopt.rewriter.workspace import Workspace
from qopt.rulelang import frame
from qopt.rulelang.helpers import HELPERS
from qopt.rulelang.library import shipped_rules, user_rules
from qopt.rulelang.values import ATTRIBUTES
from qopt.targets.target import no_target

EFFORT = int(os.environ.get("QOPT_TEST_EFFORT", "1"))
SUBJECT = model("(float[N,4] x) => (y) <float[4] w> { y = Add(x, w) }")
ATOMS = (
    "x w y 0 1 -1 2 1e999 0.5 2**63 10**30 None True 'a' '' [] [0] [1,-2] [[1],[]] x.shape Relu sdk"
)
FORMS = [
    *(f"({{}} {sign} {{}})" for sign in "+ - * / // % ** @ | & == < in is and".split()),  # noqa: SIM905
    *(f"{name}({', '.join(['{}'] * count)})" for name in HELPERS for count in (1, 2, 3)),
    *(f"({{}}).{name}" for name in ATTRIBUTES),
    *("(-{})", "({})[{}]", "({})[{}:{}]", "({})[{}, {}]", "[{}, *{}]", "[{} for a in {}]", "f'{{x}}{{w}}'"),
    *("Relu({})", "Add({}, {})", "Concat(*{}, axis={})", "Reshape({}, shape={})", "Cast({}, to={})"),
    *("Slice({}, starts={}, ends={})", "Split({}, split={})", "Conv({}, {}, pads={})", "Relu(x, **{})"),
    *("Pad(x, pads={}, mode={})", "Transpose(x, perm={})", "Softmax(x, axis={})", "Clip(x, min={})"),
    *("Split(x, num_outputs={})", "ReduceSum(x, axes={})", "Gather({}, {})", "({})({})", "TopK(x, k={})"),
]  # fmt: skip


def random_expression(chance, depth):
    if not depth or chance.random() < 0.3:
        return chance.choice(ATOMS.split())
    form = chance.choice(FORMS[-18:] if chance.random() < 0.4 else FORMS)
    return form.format(*(random_expression(chance, depth - 1) for _ in range(3)))


def outcome(path, expression):
    path.write_text(f"@prefer\ndef mine(y=Add(x, w)):\n    return {expression}\n")
    try:
        space = Workspace(load(Source(SUBJECT)), no_target())
        Sweep(space, user_rules([path]), forced=True).run(space.graph.ordered())
    except (qopt.QoptError, Runaway):
        return "refused"
    return "fired" if space.history.last else "declined"


def test_random_expressions(tmp_path):
    chance, outcomes, crashes = random.Random(0), set(), {}
    for _ in range(1000 * EFFORT):
        expression = random_expression(chance, chance.randint(1, 3))
        try:
            outcomes.add(outcome(tmp_path / "my.rules", expression))
        except Exception as error:  # so that one run names every kind
            crashes.setdefault(repr(error)[:80], expression)
    assert not crashes, "\n".join(f"{error}: {text}" for error, text in crashes.items())
    assert outcomes == {"refused", "fired", "declined"}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("10**30", "refused"),
        ("[[1], []]", "refused"),
        ("Pad(x, pads=[], mode=x.shape)", "refused"),
        ("Split(x, num_outputs=2**63)", "declined"),
        ("cast(ones([9000, 9000]), 'int8') @ cast(ones([9000, 1000]), 'int8')", "declined"),
    ],
)
def test_what_once_crashed_or_hung(tmp_path, expression, expected):
    assert outcome(tmp_path / "my.rules", expression) == expected


def damaged(chance, text):
    words = re.findall(r"\w+|\s+|.", text)
    spots = [at for at, word in enumerate(words) if not word.isspace()]
    for at in chance.sample(spots, chance.randint(1, 2)):
        alike = [word for word in words if word[:1].isalnum() == words[at][:1].isalnum()]
        words[at] = chance.choice([*chance.choices(alike, k=4), "", chance.choice(ATOMS.split())])
    return "".join(words)


def test_damaged_rules_and_examples(tmp_path):
    chance, path, refused, crashes = random.Random(0), tmp_path / "my.rules", 0, {}
    rules = [rule for rule in shipped_rules() if not re.search(r"\b_\w", rule.text)]
    for _ in range(300 * EFFORT):
        path.write_text(text := damaged(chance, chance.choice(rules).text))
        try:
            qopt.check_rules(path)
        except qopt.QoptError:
            refused += 1
        except Exception as error:
            crashes.setdefault(repr(error)[:80], text)
    assert not crashes, "\n".join(f"{error}: {text}" for error, text in crashes.items())
    assert 50 * EFFORT < refused < 250 * EFFORT


def test_few_steps_on_large_arrays_are_stopped_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(frame, "MOST_SECONDS", 0)
    slow = "[sum(ones([4000, 4000])) for a in range(900000)]"
    (tmp_path / "my.rules").write_text(f"@prefer\ndef mine(y=Add(x, w)):\n    return {slow}\n")
    with pytest.raises(qopt.QoptError, match=r"my\.rules:3: the rule takes more than 0 s"):
        qopt.rewrite(SUBJECT, "tidl", rules=tmp_path / "my.rules", enable="mine")
