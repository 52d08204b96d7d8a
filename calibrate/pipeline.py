"""The whole order of work."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from calibrate.candidate import Candidate, Step
from calibrate.data import DataSource
from calibrate.load import Loaded, load
from calibrate.options import Options
from calibrate.plan.records import Override, narrowings
from calibrate.refine.baseline import check_recipe, make_baseline, save_statistics
from calibrate.refine.clipping import clip_ranges
from calibrate.refine.duplication import duplicate_channels
from calibrate.refine.equalization import equalize_channels
from calibrate.refine.outliers import separate_outliers
from calibrate.refine.pooling import refine_global_pools
from calibrate.refine.rows import equalize_rows
from calibrate.refine.selection import Goal, Selection, select
from calibrate.refine.widening import widen
from calibrate.result import Result
from calibrate.summary import refuse_float_operators, summarize, summarize_recording
from calibrate.summary.bundles import Run, through_bundle
from calibrate.summary.keywords import takes_keywords_of
from qtools.formats import ModelSource

REWRITES = (  # they add operators or weights, and measure the model again
    Step("equalization", separate_outliers),
    Step("pooling", refine_global_pools),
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
    if options.record_only:
        return summarize_recording(loaded, check_recipe(make_baseline(loaded)))
    if options.activations != "auto" and not options.has_goal:
        return summarize(quantize(loaded))

    from calibrate.search.modes import choose_mode, compare_with_uniform

    if options.activations == "auto":
        return summarize(choose_mode(loaded, quantize))
    return summarize(compare_with_uniform(loaded, quantize(loaded), quantize))


def quantize(loaded: Loaded) -> Selection:
    """For one choice of activations."""
    options = loaded.context.options
    baseline, rewritten = rewrite_float_model(loaded)
    refined = refine(save_statistics(check_recipe(rewritten)), STEPS)  # these need no more than the statistics
    widened = widen(refined, loaded.reference)
    selection = select(widened(baseline), widened(rewritten), widened(refined), loaded)
    if not (options.has_goal or options.max_arena or options.max_size):
        return selection

    from calibrate.search.goals import meet_goals

    def refit(overrides: Mapping[str, Override]) -> Candidate:
        narrow = narrowings(overrides)  # equalization weighs the weights' rounding against the activations'
        balanced = refine(rewritten.with_overrides(narrow), STEPS) if narrow else refined
        plain, middle, best = (widened(own).with_overrides(overrides) for own in (baseline, rewritten, balanced))
        return select(plain, middle, best, loaded).candidate

    outcome = meet_goals(selection.candidate, loaded.judged_on, refit)
    return Selection(loaded, outcome.candidate, goal=Goal(outcome.met, outcome.sentence))


def rewrite_float_model(loaded: Loaded) -> tuple[Candidate, Candidate]:
    """The baseline, and what `REWRITES` make of it. A recipe may name what they make, or what a repair removes."""

    def attempt(keeps_names: bool) -> tuple[Candidate, Candidate]:
        baseline = make_baseline(replace(loaded, context=replace(loaded.context, keeps_names=keeps_names)))
        if not baseline.choices.unmatched:
            refuse_float_operators(baseline)
        return baseline, refine(baseline, REWRITES)

    found = attempt(keeps_names=False)
    if found[1].choices.unmatched:
        return min(found, attempt(keeps_names=True), key=lambda pair: len(pair[1].choices.unmatched))
    return found


def refine(candidate: Candidate, steps: Iterable[Step]) -> Candidate:
    context = candidate.context
    for step in steps:  # they all serve fixed ranges
        if step.name in context.options.steps and context.needs_ranges:
            candidate = step.run(candidate)
    return candidate
