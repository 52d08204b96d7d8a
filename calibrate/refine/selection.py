"""The one place where the baseline and the refined candidate are compared."""

from contextlib import suppress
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


def select(baseline: Candidate, rewritten: Candidate, refined: Candidate, loaded: Loaded) -> Selection:
    """Fit the refined candidate's layers, then keep whichever of the three does best on the held-out samples."""
    context, reference = loaded.context, loaded.reference
    if not context.options.steps - {"outliers", "widening"}:
        return Selection(baseline)
    if not context.fitted:
        return Selection(refined)
    runtime = context.runtime_for(baseline.model)
    rivals = [rival for rival in {c.model: c for c in (rewritten, baseline)}.values() if not rival.choices.unmatched]
    try:
        refined = fit_layers(refined)
        measured = {0: reference.measure(refined.content, runtime)}
    except RuntimeFailure as failure:
        given_up = Caution(f"The refined model was given up, because {failure}.")
        return Selection(replace(rivals[-1], remarks=(*rivals[-1].remarks, given_up)))
    if not loaded.is_held_out:  # on the samples that set its ranges, min/max looks better than it is
        return Selection(refined)
    for number, rival in enumerate(rivals, 1):
        with suppress(RuntimeFailure):
            measured[number] = reference.measure(rival.content, runtime)
    kept = [refined, *rivals][best := max(measured, key=lambda number: measured[number].score)]
    if len(rivals) not in measured or baseline.choices.unmatched:
        return Selection(kept)
    before, after = measured[len(rivals)].sqnr_db, measured[0 if best == len(rivals) else best].sqnr_db
    label = "plain" if best == len(rivals) else "refined"
    return Selection(kept, {"plain_sqnr_db": before, "refined_sqnr_db": after, "kept": label})
