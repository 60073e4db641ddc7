"""Rule files as users write them, right and wrong."""

import runpy
import textwrap
from pathlib import Path

import pytest
from oracle import fired, model, ops, rewritten

import qopt
from qopt.rulelang.library import shipped_folder, shipped_rules
from qopt.rulelang.parser import load_rules, rule_files_in
from qopt.rulelang.rule import REWRITE_KINDS, TARGET_KINDS

RELU = "(float[2,4] x) => (y) { y = Relu(x) }"
DESIGN_EXAMPLE = '''
@legalize
def slice_per_axis(y=Slice(x, starts=s, ends=e, axes=a, steps=t)):
    """Slice one axis at a time.

    fires: (float[1,4,8,8] x) => (float[1,4,4,4] y)
      <int64[2] s={0,2}, int64[2] e={4,6}, int64[2] a={2,3}>
      { y = Slice(x, s, e, a) }
    declines: (float[1,4,8,8] x) => (float[1,4,4,8] y)
      <int64[1] s={0}, int64[1] e={4}, int64[1] a={2}>
      { y = Slice(x, s, e, a) }
    """
    require(len(a) > 1)
    for i in range(len(a)):
        x = Slice(x, starts=[s[i]], ends=[e[i]], axes=[a[i]], steps=[t[i]])
    return x
'''


@pytest.fixture
def write(tmp_path):
    def write_rules(text, name="my.rules", encoding="utf-8", newline="\n"):
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding, newline=newline)
        return tmp_path / name

    return write_rules


def test_every_shipped_rule_holds_on_its_examples():
    results = qopt.check_rules()
    assert [result for result in results if result.problem] == []
    assert len({result.rule for result in results}) > 200


def test_at_least_four_rules_in_five_are_in_rule_files():
    listed = qopt.list_rules()
    assert sum(rule.file is not None for rule in listed) >= 0.8 * len(listed)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_own_file_is_tested_and_used(write, encoding, newline):
    path = write(DESIGN_EXAMPLE, encoding=encoding, newline=newline)
    assert [(result.line, result.problem) for result in qopt.check_rules(path)] == [
        (5, None),
        (8, None),
    ]
    original = model(
        "(float[4,8] x) => (y) <int64[2] s={1,2}, int64[2] e={3,5}> { y = Slice(x, s, e) }"
    )
    assert ops(rewritten(original, rules=path).model) == ["Slice", "Slice"]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("ends=[e[i]]", "ends=[e[i] + 1]", "did not fire"),
        ("starts=[s[i]], ends=[e[i]]", "starts=[s[i] + 1], ends=[e[i] + 1]", "results differ"),
        ("len(a) > 1", "len(a) > 0", "it fired"),
        ("    declines:", "    or not:", "no `declines:` example"),
        (
            "{ y = Slice(x, s, e, a) }\n    declines",
            "{ y = Slice(x, }\n    declines",
            "cannot read",
        ),
    ],
)
def test_examples_show_a_broken_rule(write, old, new, problem):
    results = qopt.check_rules(write(DESIGN_EXAMPLE.replace(old, new)))
    assert any(problem in (result.problem or "") for result in results)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import os", "not part of the rule language"),
        ("while True: pass", "not part of the rule language"),
        ("z = open('f')", "unknown name 'open'"),
        ("z = __import__('os')", "unknown name '__import__'"),
        ("z = x.__class__", "unknown attribute '__class__'"),
        ("z = lambda: 1", "not part of the rule language"),
        ("z = {1: 2}", "not part of the rule language"),
        ("z = Rleu(x)", "did you mean 'Relu'"),
        ("z = Softmax(x, axsi=1)", "did you mean 'axis'"),
        ("z = Relu(x, x)", "takes these inputs"),
        ("z = zz", "unknown name 'zz'"),
        ("z = len(x, x)", "too many positional"),
        ("z = len", "must be called"),
        ("x.shape[0] = 1", "only names can be assigned"),
        ("z = require(x)", "line of its own"),
        ("z = (1", "never closed"),
        ("z = \u201ctext\u201d", "typographic"),
        ("z = " + "-" * 200 + "1", "nested more than"),
        # These only show on a model.
        ("z = x.shape[7]", "out of range"),
        ("z = 1 // 0", "by zero"),
        ("z = later", "has no value yet"),
        ("z = 9 ** 9 ** 9", "too large"),
        ("z = [0 for a in range(9999) for b in range(9999)]", "steps"),
        ("z = Relu('text')", "must be a number"),
    ],
)
def test_mistake_is_reported_with_file_and_line(write, line, message):
    path = write(f"@simplify\ndef mine(y=Relu(x)):\n    {line}\n    later = 1\n    return Abs(x)\n")
    with pytest.raises(qopt.QoptError, match=message) as caught:
        qopt.rewrite(model(RELU), "tidl", rules=path)
    assert str(caught.value).startswith(f"{path}:3: ")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("def mine(y=Relu(x)):\n return x", 1, "has no kind"),
        ("@simplfy\ndef mine(y=Relu(x)):\n return x", 1, "no kind of rule"),
        ("@accept\ndef mine(y=Relu(x)):\n return x", 1, "no kind of rule"),
        ("@simplify\ndef mine(y):\n return y", 2, "needs a pattern"),
        ("@simplify\ndef mine(y=x):\n return y", 2, "must be an operator"),
        ("@simplify\ndef mine(y=Add(x)):\n return x", 2, "always has the input b"),
        ("@simplify\ndef mine(a=Abs(x), y=Relu(x)):\n return x", 2, "a is not part of y"),
        ("@simplify\ndef mine(y=Relu(x)):\n require(x)", 2, "returns nothing"),
        ("@simplify\ndef mine(y=Relu(x)):\n return Abs(y)", 2, "tensor that it replaces"),
        ("@simplify\ndef dead_code(y=Relu(x)):\n return x", 2, "already used"),
        ("def f(x):\n return g(x)\ndef g(x):\n return f(x)", 1, "calls itself"),
        ("A = 1\nA = 2", 2, "defined twice"),
        ("FORMAT = 2", 1, "upgrade qopt"),
    ],
)
def test_mistake_in_the_outline_of_a_file(write, text, line, message):
    path = write(text)
    with pytest.raises(qopt.QoptError, match=message) as caught:
        qopt.rewrite(model(RELU), "tidl", rules=path)
    assert str(caught.value).startswith(f"{path}:{line}: ")


@pytest.mark.parametrize(
    "statement",
    [
        "z = [0] * 10 ** 9",
        "z = zeros([10 ** 6, 10 ** 6])",
        "z = zeros([10 ** 5, 1]) + zeros([10 ** 5])",
        "z = [1]\n    for i in range(64): z = [z, z]",
        "for i in range(9999): x = Relu(x)",
    ],
)
def test_rule_cannot_exhaust_memory(write, statement):
    path = write(f"@prefer\ndef mine(y=Relu(x)):\n    {statement}\n    return Relu(x)\n")
    (note,) = qopt.rewrite(model(RELU), "tidl", rules=path, enable="mine").report.notes
    assert "at most" in note


def test_rules_that_undo_each_other_are_reported_and_the_model_stays_right(write):
    path = write("""
        @simplify
        def there(y=Relu(x)):
            return Clip(x, min=0)
    """)
    other = write("@simplify\ndef back(y=Clip(x, min=0)):\n    return Relu(x)", "other.rules")
    result = qopt.rewrite(model(RELU), "tidl", rules=[path, other])
    assert result.report.verification.status == "equal"
    assert len(result.model.graph.node) == 1
    text = " ".join(result.report.notes + [entry.reason for entry in result.report.dropped])
    assert "there" in text
    assert "back" in text


def test_file_without_rules_is_refused(write):
    with pytest.raises(qopt.QoptError, match="holds no rules"):
        qopt.check_rules(write("# nothing yet"))


def test_generated_pages_are_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate.py"))
    pages = script["pages"]()
    assert pages
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


def test_files_share_functions_but_not_private_ones(write, tmp_path):
    write("def double(x):\n    return Add(x, x)\ndef _own(x):\n    return x", "a.rules")
    write("@simplify\ndef mine(y=Mul(x, 2)):\n    return double(x)", "b.rules")
    original = model("(float[4] x) => (y) <float c={2}> { y = Mul(c, x) }")
    assert ops(rewritten(original, rules=tmp_path).model) == ["Add"]
    write("@simplify\ndef mine(y=Mul(x, 2)):\n    return _own(x)", "b.rules")
    with pytest.raises(qopt.QoptError, match="unknown name '_own'"):
        qopt.rewrite(original, "tidl", rules=tmp_path)


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (11, "{ y = ReduceSum<axes=[-1]>(x) }"),
        (13, "<int64[1] a={1}> { y = ReduceSum(x, a) }"),
    ],
)
def test_operands_bind_alike_in_every_opset(write, opset, text):
    path = write("""
        @simplify
        def mine(y=ReduceSum(x, axes=axes)):
            require(axes == [1])
            return Unsqueeze(Squeeze(MatMul(x, ones([4, 1])), axes=axes), axes=[-1])
    """)
    assert "mine" in fired(rewritten(model(f"(float[2,4] x) => (y) {text}", opset), rules=path))


def test_unmentioned_attribute_must_hold_its_default(write):
    path = write("@prefer\ndef mine(y=LeakyRelu(x)):\n    return PRelu(x, [0.01])")
    steep = model("(float[4] x) => (y) { y = LeakyRelu<alpha=0.5>(x) }")
    (note,) = rewritten(steep, rules=path, enable="mine").report.notes
    assert note.endswith("needs alpha = 0.01; found 0.5")
    assert "mine" in fired(rewritten(model("(float[4] x) => (y) { y = LeakyRelu(x) }"), rules=path))


def test_failed_requirement_is_kept_with_its_values(write):
    path = write("@legalize\ndef mine(y=Sign(x)):\n    require(x.rank == 3)\n    return x")
    report = qopt.rewrite(model("(float[2,4] x) => (y) { y = Sign(x) }"), "tidl", rules=path).report
    attempts = {(a.rule, a.needs, a.found) for a in report.after.cpu_nodes[0].tried}
    assert ("mine", "x.rank == 3", "x.rank = 2") in attempts


def test_part_that_is_all_of_the_match_is_bound(write):
    path = write("""
        @simplify
        def mine(part=Neg(x), y=Identity(part) | part):
            return Mul(x, full(part.shape, -1))
    """)
    assert "mine" in fired(rewritten(model("(float[4] x) => (y) { y = Neg(x) }"), rules=path))


def test_pattern_can_name_one_of_several_results(write):
    path = write("""
        @simplify
        def rejoined(parts=Split(x, axis=axis, **rest), y=Concat(parts[0], parts[1], axis=axis)):
            require(len(parts) == 2)
            return x
    """)
    text = "(float[4] x) => (y) {{ a, b = Split<num_outputs=2>(x) c = Concat<axis=0>({}) y = Relu(c) }}"
    assert ops(rewritten(model(text.format("a, b")), rules=path).model) == ["Relu"]
    assert "rejoined" not in fired(rewritten(model(text.format("b, a")), rules=path))


def test_shipped_files_pass_the_checks_that_a_users_files_get():
    """They are loaded without those, and each body is only compiled when a model needs it."""
    folder = shipped_folder()
    common = load_rules([folder / "common.rules"], (), {}, built_in=False).shared
    kinds = (*REWRITE_KINDS, *TARGET_KINDS)
    names = []
    for place in (folder, *sorted(path.parent for path in folder.glob("targets/*/target.toml"))):
        files = [path for path in rule_files_in([place]) if path.name != "common.rules"]
        names += [rule.name for rule in load_rules(files, kinds, common, built_in=False).rules]
    assert names[: len(shipped_rules())] == [rule.name for rule in shipped_rules()]
