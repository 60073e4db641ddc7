"""`confirm`: what the vendor's tool or the device gave, against what qopt foresaw."""

from pathlib import Path

from qopt.options import PathLike
from qopt.vendors import bug_report
from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.confirming import confirm_folder
from qopt.vendors.reports import ConfirmReport


def confirm(
    folder: PathLike, results: PathLike, *, report: PathLike | None = None
) -> ConfirmReport:
    """Compare the file that an exported folder's record.py wrote with what qopt foresaw.

    `report` names a JSON file for a bug report, which gets no weights or data.
    """
    if report is not None:
        bug_report.check_destination(Path(report))
    recorded = RecordedFolder(Path(folder))
    confirmed = confirm_folder(recorded, Path(results))
    if report is not None:
        bug_report.write_bug_report(Path(report), recorded, confirmed)
    return confirmed
