"""Run a float model on the samples, and gather statistics of its tensors."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from calibrate.collect.extremes import SMALL, collect_extremes
from calibrate.collect.logits import softmax_outputs
from calibrate.collect.recurrent import inner_ranges
from calibrate.collect.statistics import Statistics
from calibrate.context import Context
from calibrate.rules.rule import Table
from calibrate.runtime.workers import Shard
from qtools.dtypes import Range
from qtools.graph import Model


def observed_ranges(
    context: Context, model: Model, names: Collection[str], indices: Shard | None = None
) -> dict[str, Range]:
    """Min and max of the named tensors, for rewrites that depend on their size. One sample can make the difference."""
    indices = context.sound if indices is None else indices
    return collect_extremes(
        context.runnable(model), context.table, context.samples, indices, context.workers, names=names
    ).ranges()


def collect(context: Context, model: Model, *, channels: bool) -> Statistics:
    # A rearranged tensor has its source's extremes, and reading it would keep the runtime from skipping the copy.
    sources = {} if channels else _rearranged(model, context.table)
    names = {tensor.name for tensor in model.tensors()} - sources.keys()
    counted = context.fitted if channels else ()
    found = collect_extremes(
        context.runnable(model),
        context.table,
        context.samples,
        context.fitted,
        context.workers,
        names=names,
        channels_from=counted,
        whole={logits.name for _, logits in softmax_outputs(model, context.table).values() if logits.size <= SMALL},
    )
    column = {name: index for index, name in enumerate(found.names)}
    column |= {name: column[source] for name, source in sources.items() if source in column}
    inner = inner_ranges(context, model, context.fitted)
    lows, highs = (
        np.hstack([measured[:, list(column.values())], np.tile(ends, (len(measured), 1))])
        for measured, ends in zip(
            (found.lows, found.highs), np.array([*inner.values()], np.float32).reshape(-1, 2).T, strict=True
        )
    )
    return replace(found, names=[*column, *inner], lows=lows, highs=highs).within(
        {} if context.options.record_only else _input_bounds(model)
    )


def _rearranged(model: Model, table: Table) -> dict[str, str]:
    """By name: the activation whose values each rearranged one holds."""
    sources: dict[str, str] = {}
    for op in model.ops():
        if (rule := table.get(op)) and rule.rearranges and not op.input(0).is_constant:
            sources[op.outputs[0].name] = sources.get(op.input(0).name, op.input(0).name)
    return sources


def _input_bounds(model: Model) -> dict[str, Range]:
    """An input that is only read through MAXIMUM with a constant, as a mask is, matters only above that."""
    bounds = {}
    for graph in model.graphs:
        consumers = graph.consumers()
        for tensor in (tensor for tensor in graph.inputs if tensor not in graph.outputs):
            match consumers[tensor]:
                case [op] if op.kind == "MAXIMUM" and op.input(1).is_constant and op.input(1).size == 1:
                    bounds[tensor.name] = (float(op.input(1).values.item()), math.inf)
    return bounds
