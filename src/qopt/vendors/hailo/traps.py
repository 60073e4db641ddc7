"""Find the traps in a model script. docs/hailo.md lists their kinds."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qopt.data.listing import find_files
from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.core import Graph
from qopt.vendors.hailo import alls
from qopt.vendors.hailo.network import read_layers
from qopt.vendors.hailo.traps_in_layers import command_traps, layer_traps, nms_traps
from qopt.vendors.hailo.traps_in_pixels import normalization_traps
from qopt.vendors.hailo.traps_in_training import training_traps
from qopt.vendors.reports import ERROR, NOTE, ScriptFinding, ScriptReport

_MOST_MISTAKES = 50
# What word processors and web pages make of a script's characters.
_PLAIN = {
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb\u2033\uff02", '"'),
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032", "'"),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00a0\u202f\u2009\u3000", " "),
    **dict.fromkeys("\u200b\ufeff", ""),
    **dict(zip("\uff0c\uff08\uff09\uff1d", ",()=", strict=True)),
}
_TYPOGRAPHIC = re.compile(rf"""#[^\n]*|"[^"\n]*+"|'[^'\n]*+'|([{"".join(_PLAIN)}])""")


def check_script(
    path: Path, graph: Graph | None, har: Path | None, images: int | Path | None
) -> ScriptReport:
    text, findings = _plain_text(read_text(path))
    commands, mistakes = alls.parse(text)
    if len(mistakes) > _MOST_MISTAKES:
        raise QoptError(
            f"{path} holds no model script", "give an .alls file, with one command a line"
        )
    layers = None if har is None else read_layers(har)
    count = _count(images) if isinstance(images, Path) else images
    if count is not None and (not isinstance(count, int) or count < 1):
        raise QoptError(f"--images cannot be {count!r}", "give their number, folder or .npy file")
    findings += [
        ScriptFinding("syntax", m.line, ERROR, m.message, "fix that command") for m in mistakes
    ]
    findings += command_traps(commands)
    findings += training_traps(commands, count, graph)
    findings += normalization_traps(commands, graph)
    findings += layer_traps(commands, layers, graph)
    findings += nms_traps(commands, path.parent, layers)
    known = {"the model": graph, "the layers of the .har": layers, "the number of images": count}
    against = [
        "Hailo's documents and users' reports",
        *(k for k, v in known.items() if v is not None),
    ]
    return ScriptReport(
        ok=all(finding.severity == NOTE for finding in findings),
        commands=len(commands),
        findings=sorted(findings, key=lambda finding: finding.line),
        checked_against=", ".join(against) + "; Hailo's compiler was not run",
    )


def _plain_text(text: str) -> tuple[str, list[ScriptFinding]]:
    """The script as it was meant, so that its other traps are found in the same run."""
    lines, findings = [], []
    for number, line in enumerate(text.split("\n"), 1):
        found = [mark[1] for mark in _TYPOGRAPHIC.finditer(line) if mark[1]]
        lines.append(_TYPOGRAPHIC.sub(lambda mark: _PLAIN[mark[1]] if mark[1] else mark[0], line))
        if found:
            quotes = all(_PLAIN[c] in ("'", '"') for c in found)
            names = ", ".join(unicodedata.name(c).lower() for c in dict.fromkeys(found))
            findings.append(
                ScriptFinding(
                    "typographic_quotes" if quotes else "typographic_characters",
                    number,
                    ERROR,
                    f"this line has characters of a word processor or web page: {names}",
                    f"write it as {lines[-1].strip()[:200]}",
                )
            )
    return "\n".join(lines), findings


def _count(path: Path) -> int:
    return sum(_counts(find_files(path, (), [])[None]))


def _counts(files: list[Path]) -> Iterator[int]:
    for file in files:
        try:
            stacked = file.suffix.lower() == ".npy"
            shape = np.load(file, mmap_mode="r").shape if stacked else ()
        except (OSError, ValueError, EOFError, AttributeError):
            raise QoptError(f"cannot read {file} as an array", "give --images a number") from None
        yield shape[0] if shape and (len(shape) == 4 or len(files) == 1) else 1
