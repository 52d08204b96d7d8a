"""The whole order of work."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from calibrate.candidate import Candidate, Step
from calibrate.data import DataSource
from calibrate.load import load
from calibrate.options import Options
from calibrate.plan import Override
from calibrate.refine.baseline import check_recipe, make_baseline, save_statistics
from calibrate.refine.clipping import clip_ranges
from calibrate.refine.duplication import duplicate_channels
from calibrate.refine.equalization import equalize_channels
from calibrate.refine.outliers import separate_outliers
from calibrate.refine.pooling import split_global_pools
from calibrate.refine.rows import equalize_rows
from calibrate.refine.selection import select
from calibrate.refine.widening import widen
from calibrate.result import Result
from calibrate.summary import refuse_float_operators, summarize, summarize_recording
from calibrate.summary.bundles import Run, through_bundle
from calibrate.summary.keywords import takes_keywords_of
from qtools.formats import ModelSource

REWRITES = (  # they add operators or weights
    Step("equalization", separate_outliers),
    Step(None, check_recipe),  # it may name what the step before makes
    Step(None, save_statistics),  # the steps below need no more than these
    Step("pooling", split_global_pools),
)
STEPS = (
    Step("duplication", duplicate_channels),
    Step("equalization", equalize_channels),
    Step("equalization", equalize_rows),
    Step("clipping", clip_ranges),
)


@takes_keywords_of(Options)
def calibrate(model: ModelSource, data: DataSource | None, options: Options) -> Result:
    """Quantize a float model, run the result, and return it with its figures. `Result.save` writes it.

    `model` is a path or a file's bytes. `data` is a path, an array, a dict of arrays by input name, or the
    converter's `representative_dataset` function. The keywords are the command's flags; see docs/python.md.

    Raises `qtools.InputError` for wrong input, and `qtools.QtoolsError` if no working model could be made.
    """
    return through_bundle(partial(run, rerun=run), model, data, options)


def run(model: ModelSource, data: DataSource | None, options: Options, rerun: Run | None = None) -> Result:
    """With `rerun`, the advice on a poor result and in its report is tried before it is given."""
    loaded = replace(load(model, data, options), rerun=rerun and partial(rerun, model), data=data)
    baseline = make_baseline(loaded)
    if options.record_only:
        return summarize_recording(loaded, check_recipe(baseline))
    refuse_float_operators(baseline)
    rewritten = refine(baseline, REWRITES)
    refined = refine(rewritten, STEPS)
    widened = widen(refined, loaded.reference)
    candidates = (widened(baseline), widened(rewritten), widened(refined))
    selection = select(*candidates, loaded)
    if not (options.has_goal or options.max_arena):
        return summarize(loaded, selection.candidate, comparison=selection.comparison)

    from calibrate.search import meet_goal
    from calibrate.search.arena import meet_within_arena

    def refit(overrides: Mapping[str, Override]) -> Candidate:
        baseline, rewritten, refined = (candidate.with_overrides(overrides) for candidate in candidates)
        return select(baseline, rewritten, refined, loaded).candidate

    outcome = (meet_within_arena if options.max_arena else meet_goal)(selection.candidate, loaded.judged_on, refit)
    return summarize(loaded, outcome.candidate, outcome=outcome)


def refine(candidate: Candidate, steps: Iterable[Step]) -> Candidate:
    options = candidate.context.options
    for step in steps:  # those with a name serve fixed ranges
        if step.name is None or (step.name in options.steps and not options.has_float_activations):
            candidate = step.run(candidate)
    return candidate
