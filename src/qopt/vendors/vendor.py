"""What a vendor's package offers, and how it is found.

The package `qopt.vendors.NAME` holds a `VENDOR`. `check` and `rewrite` load it too, so its methods
are `deferred`.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

import qopt.vendors
from qopt.errors import QoptError, unknown_name
from qopt.targets.target import SETTINGS_FILE, Target, load_target, shipped_targets
from qopt.vendors.common.folder import Draft, damaged

if TYPE_CHECKING:
    from qopt.analysis.trace_files import Formats, TraceFormat
    from qopt.graph.core import Graph
    from qopt.reports import CheckReport
    from qopt.vendors.common.exported import ExportedFolder, Predictor
    from qopt.vendors.common.handover import Handover, Written
    from qopt.vendors.common.recorded import RecordedFolder
    from qopt.vendors.common.results import Observed, Results
    from qopt.vendors.reports import FinishReport, ScriptReport


class Vendor(Protocol):
    """Subclass this to get the defaults. Only `write` and `finish` have none."""

    # The flags that it honours, of those that only some vendors do. All others are refused.
    flags: tuple[str, ...] = ()
    # Whether its package has a record_script.py, whose results `observe` reads.
    records: bool = False

    def write(self, handover: Handover, draft: Draft) -> Written:
        """Fill the folder for the vendor's compiler."""

    def finish(self, folder: Path, plan: Any, file: Path) -> FinishReport:
        """Complete the folder with a file from the vendor's tool. `plan` is what `write` gave."""

    def predictor(self, folder: ExportedFolder) -> Predictor:
        """Decode as the folder's files configure it. `folder.runner` gives any of its tensors."""
        return folder.own_predictor()

    def inputs_fed_bgr(self, folder: ExportedFolder) -> list[str]:
        """Those whose swap of red and blue only the vendor's own files record."""
        return []

    def observe(self, folder: RecordedFolder, results: Results) -> Observed:
        """Interpret what the folder's record.py saved."""
        raise QoptError("qopt cannot read this vendor's results")

    def trace_format(self) -> TraceFormat | None:
        """That of the dumps of each layer which its tool or device writes."""
        return None

    def review(
        self, report: CheckReport, graph: Graph, har: Path | None, compiler: bool
    ) -> CheckReport:
        """Add what the vendor's own files or compiler say to the verdicts of the target's rules."""
        return report

    def check_script(
        self, script: Path, graph: Graph | None, har: Path | None, images: int | Path | None
    ) -> ScriptReport:
        """Explain the traps in a script for the vendor's compiler."""
        raise QoptError("qopt cannot read this vendor's scripts", "leave out --alls")


def deferred(module: str, function: str) -> Any:
    """A method that is a function of the vendor's package, imported when it is first called."""

    def method(vendor: Vendor, *arguments: Any) -> Any:
        return pkgutil.resolve_name(f"{type(vendor).__module__}.{module}:{function}")(*arguments)

    return method


def vendor_named(name: str) -> Vendor | None:
    if name not in _packages():
        return None
    return getattr(importlib.import_module(f"{qopt.vendors.__name__}.{name}"), "VENDOR", None)


@contextmanager
def vendor_of_folder(folder: Path, name: str) -> Iterator[Vendor]:
    """The one that its manifest names. A plan that the vendor cannot read is a damaged manifest."""
    if (vendor := vendor_named(name)) is None:
        raise damaged(folder)
    try:
        yield vendor
    except msgspec.ValidationError:
        raise damaged(folder) from None


def all_vendors() -> dict[str, Vendor]:
    return {name: vendor for name in _packages() if (vendor := vendor_named(name))}


def trace_formats() -> Formats:
    """qopt's own and every vendor's, by name."""
    from qopt.analysis.trace_files import TraceFormat

    forms = [TraceFormat(), *(vendor.trace_format() for vendor in all_vendors().values())]
    return {form.name: form for form in forms if form}


def _packages() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(qopt.vendors.__path__) if found.ispkg]


def vendor_of(target: Target, flags: dict[str, bool]) -> Vendor | None:
    """The target's vendor, if it has one. `flags` says which ones the user has given."""
    vendor = vendor_named(target.vendor)
    if target.vendor and vendor is None:
        error = unknown_name("vendor", target.vendor, all_vendors(), "(or leave the setting out)")
        raise QoptError(f"{target.folder / SETTINGS_FILE}: {error.message}", error.help)
    for flag in (flag for flag, is_given in flags.items() if is_given):
        if vendor is None or flag not in vendor.flags:
            owners = [name for name, other in all_vendors().items() if flag in other.flags]
            takers = [t for t in shipped_targets() if load_target(t).vendor in owners]
            raise QoptError(
                f"{flag} is for {' and '.join(takers)}, and the target is {target.name}",
                f"leave it out, or use --target {' or '.join(takers)}",
            )
    return vendor
