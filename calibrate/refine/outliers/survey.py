"""What the data says about a model whose norms are still stand-ins."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from calibrate.collect.extremes import collect_extremes
from calibrate.context import Context
from calibrate.prepare.norms.lowering import lower_norms
from calibrate.prepare.norms.standins import NORM
from qtools.dtypes import Array, Range
from qtools.graph import Model, Op, Tensor
from qtools.graph.edit import name_uniquely

_FEWEST_SAMPLES, _MOST_SAMPLES, _ROWS, _SECONDS = 8, 48, 8192, 3.0


@dataclass(frozen=True)
class Survey:
    """It leaves out what no sample reached, and what was not finite."""

    peaks: dict[Tensor, Array]  # each channel's largest magnitude
    energies: dict[Op, Range]  # for each NORM, the least and greatest sum of squares of a row, with epsilon


def survey(model: Model, context: Context, tensors: Iterable[Tensor] = ()) -> Survey:
    """Measure those tensors, and what every norm reads and writes."""
    name_uniquely(model)
    norms = [op for op in model.ops() if op.kind == NORM]
    wanted = [*tensors, *(tensor for op in norms for tensor in (op.input(0), op.outputs[0]))]
    probe = model.copy()
    energies = {result.name: energy for g in probe.graphs for result, energy in lower_norms(g, context).items()}
    name_uniquely(probe)
    names = {tensor.name for tensor in [*wanted, *energies.values()]}
    rows = max(op.input(0).size // op.input(0).shape[-1] for op in norms)
    count = min(max(_ROWS // max(rows, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    indices = context.spread(context.fitted or range(len(context.samples)), count)
    indices = context.affordable(probe, indices, _SECONDS, _FEWEST_SAMPLES)
    found = collect_extremes(
        context.runnable(probe),
        context.table,
        context.samples,
        indices,
        context.workers,
        names=names,
        channels_from=indices,
    )
    ranges = {name: ends for name, ends in found.ranges().items() if np.isfinite(ends).all()}
    peaks = {t: np.abs(found.channels[t.name]).max(0) for t in wanted if t.name in ranges and t.name in found.channels}
    return Survey(
        {tensor: values for tensor, values in peaks.items() if values.shape == tensor.shape[-1:]},
        {op: ranges[name] for op in norms if (name := energies[op.outputs[0].name].name) in ranges},
    )
