"""The one place where the baseline and the refined candidate are compared."""

from contextlib import suppress
from dataclasses import dataclass, replace

from calibrate.candidate import Candidate
from calibrate.context import Caution
from calibrate.load import Loaded
from calibrate.methods.estimation import is_clearly_better
from calibrate.refine.baseline import on_all_samples
from calibrate.refine.estimating import judge_on
from calibrate.refine.fitting import fit_layers
from calibrate.runtime import RuntimeFailure

_FAR_BEHIND_DB = 6.0


@dataclass(frozen=True)
class Goal:
    met: bool
    sentence: str


@dataclass(frozen=True)
class Selection:
    loaded: Loaded
    candidate: Candidate
    comparison: dict[str, float | str] | None = None  # as the summary gives it
    goal: Goal | None = None


def select(baseline: Candidate, rewritten: Candidate, refined: Candidate, loaded: Loaded) -> Selection:
    """Fit the refined candidate's layers, and keep it unless another clearly does better on the held-out samples."""
    context, reference = loaded.context, loaded.reference
    if not context.options.steps - {"outliers", "widening"}:
        return Selection(loaded, baseline)
    if not context.fitted:
        return Selection(loaded, refined)
    rivals = [rival for rival in {c.model: c for c in (rewritten, baseline)}.values() if not rival.choices.unmatched]
    try:
        refined = fit_layers(refined)
        best = judge_on(refined, reference)
    except RuntimeFailure as failure:
        given_up = Caution(f"The refined model was given up, because {failure}.")
        return Selection(loaded, replace(on_all_samples(rivals[-1]), remarks=(*rivals[-1].remarks, given_up)))
    if not loaded.is_held_out:  # on the samples that set its ranges, min/max looks better than it is
        return Selection(loaded, refined)
    kept, comparison = refined, dict[str, float | str]()
    for rival in rivals:
        with suppress(RuntimeFailure):
            is_baseline, own = rival is baseline, judge_on(rival, reference)
            if own.sqnr_db > best.sqnr_db - _FAR_BEHIND_DB and (whole := on_all_samples(rival)) is not rival:
                rival, own = whole, judge_on(whole, reference)
            wins = is_clearly_better(own.worst, best.worst)
            if is_baseline:
                comparison = {"plain_sqnr_db": own.sqnr_db, "refined_sqnr_db": best.sqnr_db}
                comparison["kept"] = "plain" if wins else "refined"
                if len(rival.statistics.samples) < len(refined.statistics.samples):
                    comparison["plain_samples"] = len(rival.statistics.samples)
            kept, best = (rival, own) if wins else (kept, best)
    return Selection(loaded, kept, comparison or None)
