"""Try fixes on the model itself, and rank those that help by what they bring back and cost.

Each trial quantizes the model, so few are made: the fixes that cost no 16-bit layer go first, and
the trials end as soon as one keeps the score at little cost.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from qopt.analysis import fixes
from qopt.analysis.fixes import Fix, Options
from qopt.analysis.runnable import in_simulator
from qopt.analysis.scorer import Outcome, Scorer
from qopt.errors import QoptError, some_names
from qopt.graph.core import Graph
from qopt.graph.protos import numpy_dtype
from qopt.options import HeadOptions, Progress, QuantizeOptions
from qopt.quant import stored
from qopt.quant.quantizer import quantize_graph
from qopt.sim.profiles import Arithmetic
from qopt.targets.target import Target

# Gives the float model as it is to be quantized, after these options of `rewrite`, and its tail.
Rewrite = Callable[[Options], tuple[Graph, Graph | None]]

_MOST_FREE_FIXES = 2  # of the findings' own
_CHEAP = 0.1  # of the multiply-accumulates in 16 bits
_POINTS_FOR_ALL_WORK = 10  # of the score: what it is worth to have all the work in 8 bits
_LEAST_SHARE_OF_LOSS = 0.1  # that a fix must bring back
_NOISE = 0.5  # points of the score
_ANY_MODEL = 0  # as a fingerprint, which statistics need only if they outlive the call


@dataclass(frozen=True)
class Trial:
    fix: Fix
    outcome: Outcome
    proposed_as: Fix  # as a finding had it


@dataclass
class Workbench:
    """Makes the model that a fix's command would, and scores it."""

    scorer: Scorer
    rewrite: Rewrite
    target: Target
    arithmetic: Arithmetic
    task: HeadOptions
    earlier: Options  # of `quantize`, which every fix keeps
    stand_ins: Mapping[str, str]  # for each tensor, the next one that the float model has
    threads: int
    progress: Progress
    statistics: Path  # where the first trial saves its calibration for the others

    @cached_property
    def _rewritten(self) -> tuple[Graph, Graph | None]:
        return self.rewrite({})

    def tried(self, proposed: Fix, number: int) -> Trial | None:
        """None if qopt refuses the fix, as it would refuse its command."""

        def tell(what: str, done: int, total: int | None) -> None:
            if done:
                self.progress(f"trial {number}: {what}", done, total)

        try:
            is_rewrite = proposed.command == "rewrite"
            graph, tail = self.rewrite(proposed.options) if is_rewrite else self._rewritten
            fix = self._with_known_names(proposed, graph)
            options = QuantizeOptions(**fix.quantizing(self.earlier))
            words = fixes.flags(fix.options) or ["the default effort"]
            self.progress(f"trying {' '.join(words)}", 0, None)
            types = {value.name: numpy_dtype(value.dtype) for value in graph.inputs}
            dataset = self.scorer.calibration.map(
                lambda feed: {name: feed[name].astype(types[name]) for name in feed.keys() & types}
            )
            head = HeadOptions() if tail else self.task
            is_saved = not is_rewrite and self.statistics.exists()
            stats = (self.statistics, _ANY_MODEL) if is_saved else None
            made = quantize_graph(graph, self.target, dataset, options, tell, stats, head)
            if not (is_rewrite or is_saved):
                saved = replace(made.calibration, preprocessing={})  # the dataset knows it
                self.statistics.write_bytes(stored.to_bytes(saved, _ANY_MODEL))
            model = in_simulator(made.quantized, self.arithmetic, self.threads)
            outcome = self.scorer.outcome(model.then(tail) if tail else model, f"trial {number}")
        except QoptError:
            return None
        return Trial(fix, outcome, proposed)

    def _with_known_names(self, fix: Fix, graph: Graph) -> Fix:
        """`--precision` cannot name a tensor that only the quantizer makes."""
        if not fix.widened:
            return fix
        known = graph.values()
        found = (name if name in known else self.stand_ins.get(name, "") for name in fix.widened)
        names = [name for name in dict.fromkeys(found) if name in known]
        if not names:
            raise QoptError("the float model has none of these tensors")
        return fixes.widen(f"Give 16 bits to {some_names(names, 3)}.", *names)


def try_fixes(
    bench: Workbench, own: Sequence[Fix], general: Sequence[Fix], goal: float
) -> list[Trial]:
    """`own` are the findings' fixes, the worst finding's first. `goal` is in percent."""
    trials: list[Trial] = []
    seen: list[object] = []
    for fix in _candidates(own, general):
        if (key := fix.key(bench.earlier)) in seen:
            continue
        seen.append(key)
        if trial := bench.tried(fix, len(seen)):
            trials.append(trial)
            if trial.outcome.kept >= goal and trial.outcome.work.int16 <= _CHEAP:
                break
    return trials


def _candidates(own: Sequence[Fix], general: Sequence[Fix]) -> Iterator[Fix]:
    free = [fix for fix in own if fix.command and not (fix.widened or fix.searches)]
    yield from [fix for at, fix in enumerate(free) if fix not in free[:at]][:_MOST_FREE_FIXES]
    yield from (fix for fix in general if not fix.searches)
    yield from [fix for fix in own if fix.widened][:1]  # which takes in the others
    yield from (fix for fix in general if fix.searches)


def helpful(trials: Sequence[Trial], before: float, goal: float) -> list[Trial]:
    """The best first, and without those that another beats in both score and cost."""
    loss = 100 - before
    least = min(before + max(_LEAST_SHARE_OF_LOSS * loss, min(_NOISE, loss / 3)), 100)

    def worth(trial: Trial) -> tuple[float, float]:
        kept, cost = trial.outcome.kept, trial.outcome.work.int16
        return min(kept, goal) - _POINTS_FOR_ALL_WORK * cost, kept

    def beats(a: Outcome, b: Outcome) -> bool:
        is_as_good = a.kept >= b.kept - (_NOISE if (a.kept >= goal) == (b.kept >= goal) else 0)
        return is_as_good and a.work.int16 <= b.work.int16

    ranked: list[Trial] = []
    for trial in sorted(trials, key=worth, reverse=True):
        if trial.outcome.kept >= least and not any(beats(t.outcome, trial.outcome) for t in ranked):
            ranked.append(trial)
    return ranked
