"""Count what `check --alls` finds in a folder of scripts that are known to work: FOLDER."""

import sys
from collections import Counter
from pathlib import Path

import qopt

if __name__ == "__main__":
    reports = [qopt.check_alls(path) for path in sorted(Path(sys.argv[1]).rglob("*.alls"))]
    print(f"{len(reports)} scripts, {sum(report.commands for report in reports):,} commands")
    traps = (f.rule for report in reports for f in report.findings if f.severity != "note")
    for rule, count in Counter(traps).most_common():
        print(f"{count:4} {rule}")
