"""How much the outputs feel noise in each channel: the diagonal of the Gauss-Newton matrix, by random projections."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from calibrate.collect.gradients import backpropagate, is_followed
from calibrate.collect.logits import softmax_outputs
from calibrate.collect.probe import Probe, activations, expose
from calibrate.collect.statistics import Statistics
from calibrate.context import Context
from calibrate.data import Samples
from calibrate.rules.rule import Table
from calibrate.rules.work import Work
from calibrate.runtime.crew import one_blas_thread
from calibrate.runtime.workers import Shard
from qtools.dtypes import Array
from qtools.graph import Model

_SECONDS, _FEWEST, _MOST = {"max": 3.0}, 4, {"max": 128}
_DEFAULT_SECONDS, _DEFAULT_MOST = 0.25, 32
_MOST_VALUES = 1 << 25  # of all activations of one sample
_LEAST_FOLLOWED = 0.9  # of the operators; with fewer, the gradients say too little to be worth their time
_TEMPERATURE = 3  # so that a sample of which a classifier is sure tells as much as one of which it is not


def add_saliency(context: Context, model: Model, statistics: Statistics) -> Statistics:
    graphs, effort = [model.graphs[entry.graph] for entry in model.entry_points()], context.options.effort
    ops, tensors = [op for graph in graphs for op in graph.ops], [t for graph in graphs for t in activations(graph)]
    followed = sum(is_followed(op, context.table) for op in ops) + sum(len(graph.outputs) for graph in graphs)
    runnable = context.runnable(model)
    if runnable.is_stream or followed < _LEAST_FOLLOWED * len(ops) or sum(t.size for t in tensors) > _MOST_VALUES:
        return statistics
    work = Work.of(model, context.table)
    count = work.samples_in(_SECONDS.get(effort, _DEFAULT_SECONDS), _FEWEST, _MOST.get(effort, _DEFAULT_MOST))
    logits = {op.outputs[0].name: op.input(0).name for op, _ in softmax_outputs(model, context.table).values()}
    probe = expose(runnable, {tensor.name for tensor in tensors})
    extremes = statistics.per_sample()
    names = (tensor.name for graph in graphs for tensor in graph.outputs)
    ends = {name: float(np.abs(extremes[name]).max(0).mean()) for name in names if len(extremes.get(name, [()])[0])}
    start = partial(_start, probe, context.table, context.samples, ends, logits)
    found: dict[str, list[Array]] = {}
    for part in context.workers.map(start, context.spread(context.fitted, count), "Measuring saliency", smallest=2):
        for name, moments in part:
            found.setdefault(name, []).append(moments)
    saliency = {}
    for name, parts in found.items():
        if name in statistics.peaks and {part.shape[1] for part in parts} == {statistics.peaks[name].shape[2]}:
            felt, mean, square = np.array(parts, np.float64).mean(0)
            saliency[name] = np.stack([felt, np.maximum(square - mean**2, 0)])
    return (
        replace(statistics, saliency=saliency) if all(np.isfinite(x).all() for x in saliency.values()) else statistics
    )


def _start(
    probe: Probe, table: Table, samples: Samples, ends: dict[str, float], logits: dict[str, str]
) -> Callable[[Shard], list[tuple[str, Array]]]:
    runner = probe.runnable.open()

    def measure(shard: Shard) -> list[tuple[str, Array]]:
        found = []
        for sample in samples.read(shard):
            graph, rng = probe.runnable.model.graphs[sample.graph], np.random.default_rng(sample.index)
            values = {
                t: x for t, x in zip(graph.outputs, runner.visit(sample), strict=True) if x.size and x.dtype == "f"
            }
            named, producers, seeds = {tensor.name: tensor for tensor in values}, graph.producers(), {}
            for tensor, peak in [(tensor, ends[tensor.name]) for tensor in values if tensor.name in ends]:
                while (
                    tensor.name not in logits
                    and (op := producers.get(tensor))
                    and (rule := table.get(op))
                    and rule.reshapes
                ):
                    tensor = op.input(0)
                source = named.get(logits.get(tensor.name, tensor.name))
                if source is not None:
                    seeds[source] = _seed(values[source], tensor.name in logits, peak, rng)
            with one_blas_thread(), np.errstate(all="ignore"):
                for tensor, gradient in backpropagate(graph, table, values, seeds, rng):
                    if gradient.ndim:
                        axis, width = (
                            table.channel_axis(gradient.ndim),
                            gradient.shape[table.channel_axis(gradient.ndim)],
                        )
                        slope, own = (np.moveaxis(x, axis, -1).reshape(-1, width) for x in (gradient, values[tensor]))
                        own = own[:: 1 + 2 * (len(own) // 1024)]
                        moments = [np.einsum("pc,pc->c", slope, slope), own.mean(0), np.square(own).mean(0)]
                        found.append((tensor.name, np.array(moments)))
        return found

    return measure


def _seed(values: Array, are_logits: bool, usual_peak: float, rng: np.random.Generator) -> Array:
    """A random direction in the output, of such a size that all outputs count by their relative error. A sample
    whose output happens to be near zero counts no more than a usual one."""
    direction = rng.standard_normal(values.shape, np.float32)
    if not are_logits:
        return np.asarray(direction / (max(float(np.linalg.norm(values)), usual_peak) or 1), np.float32)
    shares = np.exp((values - values.max(-1, keepdims=True)) / _TEMPERATURE)
    shares /= shares.sum(-1, keepdims=True)
    gradient = shares * (direction - (shares * direction).sum(-1, keepdims=True))
    return np.asarray(gradient / (4 * np.linalg.norm(gradient) + 1e-6), np.float32)
