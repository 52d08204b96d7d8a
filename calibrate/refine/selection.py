"""The one place where the baseline and the refined candidate are compared."""

from dataclasses import dataclass, replace

from calibrate.candidate import Candidate
from calibrate.context import Caution
from calibrate.load import Loaded
from calibrate.refine.fitting import fit_layers
from calibrate.runtime import RuntimeFailure


@dataclass(frozen=True)
class Selection:
    candidate: Candidate
    comparison: dict[str, float | str] | None = None  # as the summary gives it


def select(baseline: Candidate, refined: Candidate, loaded: Loaded) -> Selection:
    """Fit the refined candidate's layers, then keep whichever of the two does better on the held-out samples."""
    context, reference = loaded.context, loaded.reference
    if not context.options.steps - {"outliers"}:
        return Selection(baseline)
    if not context.fitted:
        return Selection(refined)
    runtime, has_rival = context.runtime_for(baseline.model), not baseline.choices.unmatched
    try:
        refined = fit_layers(refined)
        after = min(reference.sqnr(refined.content, runtime).values())
    except RuntimeFailure as failure:
        given_up = Caution(f"The refined model was given up, because {failure}.")
        return Selection(replace(baseline, remarks=(*baseline.remarks, given_up)) if has_rival else refined)
    if not (loaded.is_held_out and has_rival):  # on the samples that set its ranges, min/max looks better than it is
        return Selection(refined)
    try:
        before = min(reference.sqnr(baseline.content, runtime).values())
    except RuntimeFailure:
        return Selection(refined)
    kept, label = (refined, "refined") if after >= before else (baseline, "plain")
    return Selection(kept, {"plain_sqnr_db": before, "refined_sqnr_db": after, "kept": label})
