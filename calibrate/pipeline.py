"""The whole order of work: read, prepare, collect, plan, refine, rewrite, verify."""

from dataclasses import replace

from calibrate.data import DataSource
from calibrate.load import take_in
from calibrate.load.keywords import takes_keywords_of
from calibrate.options import Options
from calibrate.refine.measure import measure
from calibrate.refine.selection import Drafter
from calibrate.result import Result
from calibrate.summary import conclude, conclude_recording, refuse_float_operators
from qtools.formats import ModelSource


@takes_keywords_of(Options)
def calibrate(model: ModelSource, data: DataSource | None, options: Options) -> Result:
    """Quantize a float model, run the result, and return it with its figures. `Result.save` writes it.

    `model` is a path or a file's bytes. `data` is a path, an array, a dict of arrays by input name, or the
    converter's `representative_dataset` function. The keywords are the command's flags; see docs/python.md.

    Raises `qtools.InputError` for wrong input, and `qtools.QtoolsError` if no working model could be made.
    """
    intake = take_in(model, data, options)
    job, reference = intake.job, intake.evaluation or intake.reference
    prepared, statistics = measure(intake)
    drafter = Drafter(intake, prepared, statistics, intake.recipe.resolve(prepared, job.options.activations))
    if job.options.record_only:
        return conclude_recording(drafter)
    refuse_float_operators(drafter.plain)

    start = drafter.refined() if job.options.steps else drafter.plain
    draft = drafter.settle(start)
    if not job.options.has_goal:
        return conclude(drafter, draft, reference, None)

    from calibrate.search import meet_goal

    outcome = meet_goal(draft, reference, lambda raised: drafter.settle(replace(start, scheme=raised.scheme)))
    return conclude(drafter, outcome.draft, reference, outcome)
