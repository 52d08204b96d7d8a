"""The whole order of work."""

from calibrate.candidate import Step
from calibrate.data import DataSource
from calibrate.load import load
from calibrate.options import Options
from calibrate.refine.baseline import make_baseline
from calibrate.refine.clipping import clip_ranges
from calibrate.refine.duplication import duplicate_channels
from calibrate.refine.equalization import equalize_channels
from calibrate.refine.selection import select
from calibrate.result import Result
from calibrate.summary import refuse_float_operators, summarize, summarize_recording
from calibrate.summary.keywords import takes_keywords_of
from qtools.formats import ModelSource

STEPS = (
    Step("duplication", duplicate_channels),
    Step("equalization", equalize_channels),
    Step("clipping", clip_ranges),
)


@takes_keywords_of(Options)
def calibrate(model: ModelSource, data: DataSource | None, options: Options) -> Result:
    """Quantize a float model, run the result, and return it with its figures. `Result.save` writes it.

    `model` is a path or a file's bytes. `data` is a path, an array, a dict of arrays by input name, or the
    converter's `representative_dataset` function. The keywords are the command's flags; see docs/python.md.

    Raises `qtools.InputError` for wrong input, and `qtools.QtoolsError` if no working model could be made.
    """
    loaded = load(model, data, options)
    baseline = refined = make_baseline(loaded)
    if options.record_only:
        return summarize_recording(loaded, baseline)
    refuse_float_operators(baseline)
    for step in STEPS:
        if step.name in options.steps:
            refined = step.run(refined)
    selection = select(baseline, refined, loaded)
    if not options.has_goal:
        return summarize(loaded, selection.candidate, comparison=selection.comparison)

    from calibrate.search import meet_goal

    outcome = meet_goal(
        selection.candidate,
        loaded.judged_on,
        lambda overrides: select(baseline, refined.with_overrides(overrides), loaded).candidate,
    )
    return summarize(loaded, outcome.candidate, outcome=outcome)
