"""import-linter sees only imports, so this reads the names and the texts in the source."""

import ast
import re
from pathlib import Path

import qopt

SOURCE = Path(qopt.__file__).parent
NAMES = re.compile(
    r"tidl|\bTI\b|texas.?instruments|hailo|rvc4|qualcomm|luxonis|depthai|snpe|qairt"
    r"|netFormat|\btempDir|debug_level",
    re.IGNORECASE,
)
AT_HOME = ("vendors/", "sim/profiles/")
EXCEPTIONS = {
    ("targets/scheme.py", "tidl"),  # among the profiles that a target may name
    ("cli/recipes.py", 'write one option on each line, as target = "tidl"; '),
}


def named_in(code):
    """Comments and docstrings may give a vendor as an example, or as the source of a fact."""
    nodes = list(ast.walk(ast.parse(code)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    fields = (value for node in nodes if node not in docstrings for value in vars(node).values())
    return {text for text in fields if isinstance(text, str) and NAMES.search(text)}


def test_the_search_finds_names_and_texts_but_no_comments():
    code = '"""Hailo."""\ndef _tidl_name(x):\n    return f"{x.hailo}_netFormat"  # RVC4\n'
    assert named_in(code) == {"_tidl_name", "hailo", "_netFormat"}


def test_no_code_names_a_vendor_outside_its_package_and_the_profiles():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    found = {
        (name, text)
        for name, path in files.items()
        if not name.startswith(AT_HOME)
        for text in named_in(path.read_text("utf-8"))
    }
    assert found <= EXCEPTIONS
