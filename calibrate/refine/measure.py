"""The repaired float model and its statistics: measured now, or read from a file."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from calibrate.collect.details import add_grids, add_histograms, add_row_peaks
from calibrate.collect.extremes import collect_extremes
from calibrate.collect.recurrent import inner_ranges
from calibrate.collect.statistics import Statistics
from calibrate.context import Job
from calibrate.load import Intake
from calibrate.load.holdout import warn_of_outliers
from calibrate.rules.rule import Table
from qtools.files import write_atomically
from qtools.graph import Model
from qtools.text import counted

if TYPE_CHECKING:
    from calibrate.load.saved import Saved


def measure(intake: Intake) -> tuple[Model, Statistics]:
    job, options = intake.job, intake.job.options
    if intake.saved:
        return _reuse(intake, intake.saved)
    model = intake.original.copy()
    if not options.record_only:
        intake.dialect.repair(model, job)
    in_full = bool(options.save_statistics or options.steps & {"clipping", "equalization"})
    statistics = collect(job, model, channels=in_full)
    if "outliers" not in options.steps and "outliers" not in options.skip:
        warn_of_outliers(job, model, statistics)
    if in_full:
        statistics = add_grids(job, add_row_peaks(job, model, statistics))
    if options.save_statistics:
        from calibrate.load.saved import pack_statistics

        statistics = add_histograms(job, model, statistics, statistics.names)
        packed = pack_statistics(statistics, intake.source, model, job)
        write_atomically(options.save_statistics, packed, intake.paths)
    return model, statistics


def collect(job: Job, model: Model, *, channels: bool) -> Statistics:
    # A rearranged tensor has its source's extremes, and reading it would keep the runtime from skipping the copy.
    sources = {} if channels else _rearranged(model, job.table)
    names = {tensor.name for tensor in model.tensors()} - sources.keys()
    counted = job.fitted if channels else ()
    found = collect_extremes(
        job.runnable(model), job.table, job.samples, job.fitted, job.workers, names=names, channels_from=counted
    )
    column = {name: index for index, name in enumerate(found.names)}
    column |= {name: column[source] for name, source in sources.items() if source in column}
    inner = inner_ranges(job, model, job.fitted)
    lows, highs = (
        np.hstack([measured[:, list(column.values())], np.tile(ends, (len(measured), 1))])
        for measured, ends in zip(
            (found.lows, found.highs), np.array([*inner.values()], np.float32).reshape(-1, 2).T, strict=True
        )
    )
    return replace(found, names=[*column, *inner], lows=lows, highs=highs).within(job.bounds)


def _rearranged(model: Model, table: Table) -> dict[str, str]:
    """By name: the activation whose values each rearranged one holds."""
    sources: dict[str, str] = {}
    for op in model.ops():
        if (rule := table.get(op)) and rule.rearranges and not op.input(0).is_constant:
            sources[op.outputs[0].name] = sources.get(op.input(0).name, op.input(0).name)
    return sources


def _reuse(intake: Intake, saved: Saved) -> tuple[Model, Statistics]:
    job = intake.job
    job.notes.append(f"Used the saved statistics of {counted(len(saved.statistics.samples), 'sample')}.")
    job.warnings += saved.warnings
    if others := saved.options_unlike(job.options):
        job.notes.append(f"The model keeps the repairs that were made for {', '.join(others)}.")
    if saved.model is None:
        return intake.original.copy(), saved.statistics
    intake.dialect.reshape_interface(saved.model, job)
    return saved.model, saved.statistics
