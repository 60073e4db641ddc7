"""Compare two runs layer by layer, and name the first layer at which they part."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from qopt.analysis.causes.base import percent
from qopt.analysis.findings import POOR_DB
from qopt.analysis.measures import Distribution, Points
from qopt.analysis.reports import Finding, TracedLayer, TracesReport
from qopt.analysis.trace_files import Dump, Run, TraceFormat
from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.tasks.sqnr import MOST_DB, ErrorSum

Pair = tuple[Dump | None, Dump | None]

_SUDDEN_DB = 10


def compare_runs(ours: Run, theirs: Run, min_sqnr: float | None) -> TracesReport:
    """`ours` is the one that is trusted."""
    form = theirs.vendors_format or ours.vendors_format or TraceFormat()
    notes = list(_share_names(ours, theirs, form))
    with np.errstate(all="ignore"):
        results = [_compare(*pair, form.converted) for pair in _pairs(ours, theirs, form.converted)]
    layers = [layer for layer, _ in results]
    if not any(layer.compared for layer in layers):
        raise QoptError(
            f"no layer of {ours.path} has the name and size of one of {theirs.path}",
            "trace the same model twice, and put each run's list of layers beside its traces",
        )
    if min_sqnr is None and {alike for _, alike in results} - {None} != {True}:
        min_sqnr = POOR_DB
    layers = [_judged(layer, min_sqnr) for layer in layers]
    if any(layer.compared == "fitted" for layer in layers):
        notes.append(
            "some layers have integers only, so their scale was fitted, and a wrong scale "
            f"cannot show; {form.floats_help or 'copy the traces again'}"
        )
    findings = [*_departures(layers, min_sqnr), *_stops(layers, ours, theirs)]
    return TracesReport(
        ok=not any(finding.severity == "error" for finding in findings),
        a=str(ours.path),
        b=str(theirs.path),
        min_sqnr=min_sqnr,
        findings=findings,
        layers=layers,
        notes=notes,
    )


def _share_names(a: Run, b: Run, form: TraceFormat) -> Iterator[str]:
    unnamed = [run for run in (a, b) if run.vendors_format and not run.names]
    if len(unnamed) == 2:
        yield f"there is no {form.names_file}, so layers go by their data ids; see --layer-info"
    elif unnamed:
        other, lack = b if unnamed[0] is a else a, f"{unnamed[0].path} has no {form.names_file}"
        if not other.vendors_format:
            raise QoptError(
                f"{lack}, and its data ids are not qopt's",
                f"give it with --layer-info; {form.names_help}",
            )
        unnamed[0].take_names(other.names)
        yield f"{lack}, and is taken to have the other's data ids"


def _label(dump: Dump) -> str:
    where = f"subgraph {dump.subgraph}, " * bool(dump.subgraph)
    return (dump.name or f"{where}data id {dump.id}") + f" (core {dump.core})" * bool(dump.core)


def _is_converter(dump: Dump, suffix: str) -> bool:
    return bool(suffix) and (dump.name or "").endswith(suffix)


def _keyed(run: Run, other: Run, converted: str) -> dict[tuple[str, int], Dump]:
    """A name that comes twice, as one subgraph's output and the next one's input, is counted."""
    # Only qopt's runs lack the chip's converters; in a vendor's, a missing one was not reached.
    offered = {dump.name for dump in (run if other.vendors_format else other).dumps}
    renamed = {
        dump.name: dump.name.removesuffix(converted)
        for dump in run.dumps
        if dump.name and _is_converter(dump, converted) and dump.name not in offered
    }
    renamed |= {plain: name for name, plain in renamed.items()}
    keyed, seen = {}, Counter[str]()
    for dump in run.dumps:
        label = _label(replace(dump, name=renamed.get(dump.name or "", dump.name)))
        keyed[label, seen[label]] = dump
        seen[label] += 1
    return keyed


def _pairs(a: Run, b: Run, converted: str) -> list[Pair]:
    """In the order of A, with what only B has after the layer that it follows there."""
    ours, theirs = _keyed(a, b, converted), _keyed(b, a, converted)
    places = {key: (index, 0) for index, key in enumerate(ours)}
    last = -1
    for index, key in enumerate(theirs, 1):
        last = places.setdefault(key, (last, index))[0]
    return [(ours.get(key), theirs.get(key)) for key in sorted(places, key=places.__getitem__)]


def _compare(a: Dump | None, b: Dump | None, converted: str) -> tuple[TracedLayer, bool | None]:
    """Also whether the two hold integers of one width, if either holds any."""
    known = a or b
    assert known is not None
    shape = list(known.shape)
    while len(shape) > 4 and shape[1] == 1:
        del shape[1]
    name = _label(b if b and b.name and not _is_converter(b, converted) else known)
    layer = TracedLayer(
        name=name, id_a=a.id if a else None, id_b=b.id if b else None, shape=shape, status="missing"
    )
    if a is None or b is None:
        return layer, None
    if a.size != b.size:
        return replace(layer, status="size"), None
    (x, p), (y, q) = a.read(), b.read()
    alike = (
        None
        if p is None and q is None
        else p is not None and q is not None and p.itemsize == q.itemsize
    )
    first, second, how = p if x is None else x, q if y is None else y, "values"
    if first is None or second is None:
        return replace(layer, status="truncated"), None
    if x is not None and y is not None:
        first, second = _indices(x, y), _indices(y, x)
    if p is not None and q is not None and alike:
        q = q if b.is_sign_known else q.view(p.dtype)
        p = p if a.is_sign_known else p.view(q.dtype)
        # Two programs may round the same codes to floats in different ways.
        same = np.array_equal(p, q) and np.allclose(first, second, 1e-5, 0)
        if x is None or y is None:
            first, second, how = p, q, "codes"
        elif same:
            second = first
    elif x is None and (y is not None or second.itemsize > first.itemsize):
        first, how = _fitted(first, second), "fitted"
    elif y is None:
        second, how = _fitted(second, first), "fitted"
    return _measured(replace(layer, compared=how), first, second), alike


def _indices(array: Array, other: Array) -> Array:
    """A file of floats may hold 4-byte integers as they are; as floats they are tiny."""
    tiny = array.dtype == np.float32 and np.abs(array).max() < np.finfo(np.float32).tiny
    return array.view(np.int32) if tiny and other.dtype.kind in "iu" else array


def _fitted(codes: Array, like: Array) -> Array:
    """The codes with the scale and offset that give them the mean and the spread of `like`.

    Least squares would shrink wrong codes to that mean, which can look like a fair match.
    """
    x, y = codes.astype(np.float64), like.astype(np.float64)
    return np.asarray((x - x.mean()) * (y.std() / x.std() if x.std() else 0) + y.mean())


def _measured(layer: TracedLayer, a: Array, b: Array) -> TracedLayer:
    a, b = a.astype(np.float64), b.astype(np.float64)
    equal = (a == b) | (np.isnan(a) & np.isnan(b))
    gap = np.where(equal, 0, b - a)
    error, seen, points = ErrorSum().add(a, gap), Distribution(None), Points()
    seen.add(a)
    points.add(a, b)
    measurable = bool(np.isfinite(gap).all())
    return replace(
        layer,
        status="identical" if equal.all() else "close",
        sqnr_db=error.sqnr if measurable else -MOST_DB,
        cosine=error.cosine,
        max_abs=float(np.abs(gap).max()) if measurable else None,
        differing=float(1 - equal.mean()),
        histogram=seen.histogram(),
        points=points.listed(),
    )


def _judged(layer: TracedLayer, min_sqnr: float | None) -> TracedLayer:
    departs = layer.status == "close" and (min_sqnr is None or (layer.sqnr_db or 0) < min_sqnr)
    return replace(layer, status="departs") if departs else layer


def _finding(kind: str, layer: TracedLayer, message: str, evidence: list[str], fix: str) -> Finding:
    name = layer.name
    return Finding(kind=kind, tensor=name, layer=name, message=message, evidence=evidence, cure=fix)


def _describe(layer: TracedLayer) -> str:
    if layer.max_abs is None:
        return "it holds NaN or infinity in one run only"
    unit = " steps" if layer.compared == "codes" else ""
    return (
        f"its SQNR is {layer.sqnr_db:.1f} dB; {percent(layer.differing or 0)} of its values "
        f"differ, by up to {layer.max_abs:.3g}{unit}"
    )


def _departures(layers: list[TracedLayer], min_sqnr: float | None) -> Iterator[Finding]:
    compared = [layer for layer in layers if layer.compared]
    first = next((layer for layer in compared if layer.status == "departs"), None)
    if first is not None:
        before = compared[: compared.index(first)]
        evidence = [_describe(first)]
        if not before:
            fix = "The runs differ from their start: check that both got the same input."
        elif min_sqnr is None:
            evidence.append("every layer before it is identical")
            fix = (
                "Runs in the same types should be identical. Check that both use the same "
                "artifacts and firmware; if they do, report this layer."
            )
        else:
            evidence.append(
                f"every layer before it has {min_sqnr:g} dB or more; {before[-1].name!r} is "
                + (
                    "identical"
                    if before[-1].status == "identical"
                    else f"at {before[-1].sqnr_db:.1f} dB"
                )
            )
            fix = "Give this layer 16 bits. `qopt analyze` tells why it loses, and if that matters."
        yield _finding(
            "departs", first, f"{first.name!r} is the first layer that departs.", evidence, fix
        )
    # Any rounding is a long way down from an identical layer.
    steps = [(p, q) for p, q in pairwise(compared) if p.status != "identical"]
    drops = [((p.sqnr_db or 0) - (q.sqnr_db or 0), q) for p, q in steps]
    drop, layer = max(drops, key=lambda entry: entry[0], default=(0, None))
    if layer is not None and layer is not first and drop >= _SUDDEN_DB:
        message = f"The SQNR falls most at {layer.name!r}, by {drop:.0f} dB."
        fix = "Look at this layer's range, and try it in 16 bits."
        yield replace(
            _finding("sudden_drop", layer, message, [_describe(layer)], fix), severity="warning"
        )
    for layer in [layer for layer in layers if layer.status == "size"][:1]:
        count = sum(layer.status == "size" for layer in layers)
        evidence = [f"{count:,} of the layers cannot be compared for that reason"]
        fix = "Trace the same model at the same shapes, each run with its own list of layers."
        yield _finding("sizes_differ", layer, f"{layer.name!r} has two sizes.", evidence, fix)


def _stops(layers: list[TracedLayer], a: Run, b: Run) -> Iterator[Finding]:
    last = max(
        index for index, layer in enumerate(layers) if layer.compared or layer.status == "size"
    )
    for layer in [layer for layer in layers[:last] if layer.status == "truncated"][:1]:
        message = f"A file of {layer.name!r} is cut short."
        yield _finding(
            "truncated", layer, message, [], "Copy the traces again, and check for a full disk."
        )
    after = [layer for layer in layers[last + 1 :] if _was_due(layer, a, b)]
    if after:
        first, final = after[0], after[-1]
        who = "Run A" if final.id_a is None else "Run B" if final.id_b is None else "One run"
        yield _finding(
            "stopped",
            first,
            f"{who} stopped {'in' if first.status == 'truncated' else 'before'} {first.name!r}.",
            [f"its last full layer is {layers[last].name!r}; the other has {len(after):,} more"],
            "A run stops at a layer that hangs or fails, or when the disk is full: see its log.",
        )


def _was_due(layer: TracedLayer, a: Run, b: Run) -> bool:
    """A run does not miss what its own list lacks: the CPU's layers, or another's converters."""
    lacking = a if layer.id_a is None else b
    if layer.status == "truncated":
        return True
    if not lacking.vendors_format:
        return False  # its index is written last
    listed = {name for _, name in lacking.names.values()}
    return not listed or layer.name.partition(" (core ")[0] in listed
