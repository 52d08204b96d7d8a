"""The first candidate: the prepared float model with its statistics, measured now or read from a file."""

from calibrate import prepare
from calibrate.candidate import Candidate
from calibrate.collect import collect
from calibrate.collect.details import add_grids, add_histograms, add_row_peaks
from calibrate.dialects import dialect_of
from calibrate.load import Loaded
from calibrate.load.holdout import outlier_warnings
from calibrate.refine.outliers import tame_outliers
from calibrate.refine.pooling import split_global_pools
from qtools.files import write_atomically
from qtools.text import counted


def make_baseline(loaded: Loaded) -> Candidate:
    context, options, dialect = loaded.context, loaded.context.options, dialect_of(loaded.context.format)
    if saved := loaded.saved:
        remarks = [*loaded.remarks, f"Used the saved statistics of {counted(len(saved.statistics.samples), 'sample')}."]
        remarks += saved.warnings
        if others := saved.options_unlike(options):
            remarks.append(f"The model keeps the repairs that were made for {', '.join(others)}.")
        if saved.model:
            remarks += dialect.reshape_interface(saved.model, context)
        return Candidate.of(context, saved.model or loaded.original, saved.statistics, remarks)
    model, remarks = loaded.original, []
    if not options.record_only:
        outliers, pools = (
            [tame_outliers] * ("equalization" in options.steps),
            [split_global_pools] * ("pooling" in options.steps),
        )
        model, remarks = prepare.apply([*dialect.REPAIRS, *outliers, *dialect.LOWERINGS, *pools], model, context)
    remarks = [*loaded.remarks, *remarks]
    in_full = bool(options.save_statistics or options.steps & {"clipping", "equalization"})
    statistics = collect(context, model, channels=in_full)
    if "outliers" not in options.steps and "outliers" not in options.skip:
        remarks += outlier_warnings(context, model, statistics)
    if in_full:
        statistics = add_grids(context, add_row_peaks(context, model, statistics))
    if options.save_statistics:
        from calibrate.load.saved import pack_statistics

        statistics = add_histograms(context, model, statistics, statistics.names)
        write_atomically(options.save_statistics, pack_statistics(statistics, model, context, remarks), context.paths)
    return Candidate.of(context, model, statistics, remarks)
