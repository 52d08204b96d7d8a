"""Which samples are fitted, which are held back to judge the result, and which are corrupt."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from calibrate.collect.statistics import Statistics
from calibrate.context import Job
from calibrate.data import Samples
from calibrate.methods.outliers import find_outliers
from calibrate.runtime.workers import Shard
from qtools.dtypes import Array
from qtools.graph import Model

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 8, 128, 5
_NAMES_SHOWN = 5


def split_samples(job: Job, is_stream: bool) -> list[int]:
    """Set `job.fitted`, and return the held-out samples: about one in eight of each signature's."""
    everything = range(len(job.samples))
    parts = job.workers.map(partial(_start, job.samples), everything, "Checking the data")
    rows = [row for part in parts for row in part]
    fitted: list[int] = []
    held_out: list[int] = []
    for graph in dict.fromkeys(map(job.samples.graph_of, everything)):
        indices = [index for index in everything if job.samples.graph_of(index) == graph]
        loudness = np.array([rows[index] for index in indices]).reshape(len(indices), -1)
        corrupt = _outliers(indices, loudness) if "outliers" in job.options.steps else {}
        if corrupt:
            job.warnings.append(f"Left out {_describe(job, corrupt)}. If that is real data, add --skip outliers.")
        sound = np.array([index not in corrupt for index in indices])
        indices, loudness = np.array(indices)[sound].tolist(), loudness[sound]
        count = min(max(len(indices) // _HELD_OUT_SHARE, 2), _MOST_HELD_OUT) * (len(indices) >= _FEWEST_TO_HOLD_OUT)
        loudest = {indices[position] for position in loudness.argmax(0)}  # ranges should have seen these
        chosen = (
            indices[len(indices) - count :]
            if is_stream
            else job.spread([i for i in indices if i not in loudest], count)
        )
        held_out += chosen
        fitted += sorted(set(indices) - set(chosen))
    job.fitted = fitted
    return held_out


def warn_of_outliers(job: Job, model: Model, statistics: Statistics) -> None:
    """For runs that keep every sample, from what has been measured anyway."""
    for entry in model.entry_points():
        inputs = {tensor.name for tensor in model.graphs[entry.graph].inputs} - set(job.feedback.values())
        columns = [column for column, name in enumerate(statistics.names) if name in inputs]
        rows = [row for row, index in enumerate(statistics.samples) if job.samples.graph_of(index) == entry.graph]
        loudness = np.maximum(-statistics.lows[:, columns], statistics.highs[:, columns])[rows]
        if corrupt := _outliers(statistics.samples[rows].tolist(), loudness):
            job.warnings.append(
                f"The ranges are stretched by {_describe(job, corrupt)}. Remove it, or use the default effort."
            )


def _outliers(indices: list[int], loudness: Array) -> dict[int, float]:
    return {indices[position]: ratio for column in loudness.T for position, ratio in find_outliers(column).items()}


def _describe(job: Job, corrupt: Mapping[int, float]) -> str:
    names = ", ".join(map(job.samples.describe, sorted(corrupt)[:_NAMES_SHOWN]))
    more = f" and {len(corrupt) - _NAMES_SHOWN} more" if len(corrupt) > _NAMES_SHOWN else ""
    return f"{names}{more}, with values {min(corrupt.values()):.0f} times larger than any other sample's"


def _start(samples: Samples) -> Callable[[Shard], list[list[float]]]:
    return lambda shard: [
        [float(max(-x.min(initial=0), x.max(initial=0))) for x in sample.feed.values() if x.dtype.kind == "f"]
        for sample in samples.read(shard)
    ]
