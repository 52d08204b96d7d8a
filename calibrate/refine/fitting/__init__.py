"""Fit each layer in turn to the float model's outputs, from the inputs that the quantized model really gives it."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from calibrate.candidate import Candidate
from calibrate.data import Samples
from calibrate.methods.gptq import Hessian, clip_for_few_levels, limit_rows
from calibrate.methods.weights import IntegerWeights, round_to_nearest, weight_scales
from calibrate.plan import Plan
from calibrate.refine.fitting.frontier import Frontier, values_held
from calibrate.refine.fitting.patches import Patches
from calibrate.rewrite import real_weights, rewrite, set_weights
from calibrate.rules.layer import Layer
from calibrate.rules.rule import Table
from calibrate.runtime.workers import Shard
from qtools.dtypes import Array, integer_limits
from qtools.graph import Model, Op


@dataclass(frozen=True)
class Budget:
    live_values: int  # held between layers; early layers have large inputs and many patches, so get fewer samples
    fewest_samples: int  # where they fit
    most_samples: int
    patches: int
    patch_values: int


BUDGETS = {"default": Budget(40 << 20, 100, 400, 4096, 1 << 21), "max": Budget(200 << 20, 512, 4096, 32768, 1 << 24)}
_PATCHES_PER_COLUMN, _FEWEST_PATCHES, _FEWEST_SAMPLES = 3, 256, 4
_GROWTH = 1.8  # of a weight scale by refitting: the plan leaves room for twice the multiplier


def fit_layers(candidate: Candidate) -> Candidate:
    context, steps = candidate.context, candidate.context.options.steps
    # With state carried between samples, part of a graph cannot be run on its own.
    if not steps & {"rounding", "correction"} or not context.fitted or context.runnable(candidate.model).is_stream:
        return candidate
    fitted: dict[Op, IntegerWeights] = {}
    for graph in dict.fromkeys(entry.graph for entry in candidate.model.entry_points()):
        indices = [index for index in context.fitted if context.samples.graph_of(index) == graph]
        task = _Task(candidate.plan, graph, context.samples, indices, steps, BUDGETS[context.options.effort])
        if (layers := task.layers()) and indices:
            results = context.workers.stream(task.run, len(layers), "Fitting layers")
            fitted |= {op: weights for (op, _), weights in zip(layers, results, strict=True) if weights}
    return replace(candidate, fitted=fitted)


def with_shared_weights(model: Model, table: Table) -> dict[Op, Layer]:
    """Layers whose weights must stay as they are, or the file would hold a copy for each."""
    layers = {op: layer for op in model.ops() if (layer := table.layer(op))}
    users = Counter(id(op.input(layer.weights).data) for op, layer in layers.items())
    return {op: layer for op, layer in layers.items() if users[id(op.input(layer.weights).data)] > 1}


@dataclass(frozen=True)
class _Task:
    plan: Plan
    graph: int
    samples: Samples
    indices: Shard
    steps: frozenset[str]
    budget: Budget

    def layers(self) -> list[tuple[Op, Layer]]:
        graph = self.plan.model.graphs[self.graph]
        if any(tensor.dtype in ("resource", "variant", "string") for tensor in graph.tensors()):
            return []  # these cannot cross from one piece to the next
        computed = {*graph.inputs, *graph.producers()}
        return [
            (op, layer)
            for op in graph.ops
            if self.plan.is_integer(op) and (layer := self.plan.table.layer(op))
            if {t for t in op.operands if not t.is_constant} == {op.input(layer.data)} <= computed
        ]

    def run(self) -> Iterator[IntegerWeights | None]:
        plan, rewritten, layers = self.plan, rewrite(self.plan), self.layers()
        shared = with_shared_weights(plan.model, plan.table)
        indices = np.random.default_rng(0).permutation(self.indices)[: self.budget.most_samples].tolist()
        integer = Frontier(rewritten.model, self.graph, self.samples, indices)
        floating = self._float_patches(layers, indices)
        # One BLAS thread, as its sums depend on how they are split. The float model works one layer ahead instead.
        with threadpool_limits(1), ThreadPoolExecutor(1) as helper:
            ahead = helper.submit(next, floating, None)
            for op, layer in layers:
                choice, exact = ahead.result()  # type: ignore[misc]
                ahead = helper.submit(next, floating, None)
                twin, zero = rewritten.twins[op], plan.read_as[op, layer.data].zero_point
                patches = choice.gather(integer.inputs_of(twin, layer.data, len(choice.picks)), zero)
                fitted = None
                if patches.shape[1] > choice.checked and np.isfinite(exact).all():
                    fitted = self._fit(op, layer, exact, patches, choice.checked, op in shared)
                    set_weights(plan, op, twin, fitted)
                yield fitted

    def _float_patches(self, layers: list[tuple[Op, Layer]], indices: Shard) -> Iterator[tuple[Patches, Array]]:
        model, budget = self.plan.model, self.budget
        frontier = Frontier(model, self.graph, self.samples, indices)
        held = values_held(frontier.graph)[[frontier.position[op] for op, _ in layers]]
        count = 0
        for (op, layer), most_ahead in zip(layers, np.maximum.accumulate(held[::-1])[::-1], strict=True):
            weights = op.input(layer.weights)
            channels = max(weights.shape[layer.out_axis], 1)
            columns, positions = max(weights.size // channels, 1), max(op.outputs[0].size // channels, 1)
            wanted = min(budget.patches, budget.patch_values // (columns * layer.groups))
            wanted = max(wanted, _PATCHES_PER_COLUMN * columns, _FEWEST_PATCHES)
            affordable = min(max(budget.live_values // max(int(most_ahead), 1), _FEWEST_SAMPLES), len(indices))
            # More samples cost a run of all that comes before, so they must come in numbers and be enough to help.
            needed = min(max(wanted // positions, budget.fewest_samples), affordable)
            if not count or (needed >= min(1.5 * count, len(indices)) and 2 * needed * positions >= columns):
                count = max(needed, count)
            inputs = frontier.inputs_of(op, layer.data, count)
            choice = Patches.choose(model, op, layer, inputs, wanted)
            patches = choice.gather(inputs)
            del inputs  # or the next layer's would be held beside them
            yield choice, patches

    def _fit(
        self, op: Op, layer: Layer, exact: Array, patches: Array, checked: int, keep_weights: bool
    ) -> IntegerWeights:
        plan, dtype = self.plan, self.plan.weight_type(op)
        matrix, bias = real_weights(op, layer)
        input_scale, limit = plan.read_as[op, layer.data].scale, integer_limits(dtype)[1]

        def scales_for(values: Array) -> Array:
            return weight_scales(values, bias, input_scale, plan.precision[op], dtype, plan.per_channel(op))

        unit = scales_for(matrix)[..., None]
        weights = wanted = matrix / unit
        exact /= np.float32(input_scale)
        exact -= patches
        residual = exact @ weights.swapaxes(1, 2)
        limit_rows(residual)
        hessian = Hessian(patches, checked if "correction" in self.steps else 0)
        if "correction" in self.steps and not keep_weights:
            wanted = np.clip(weights + hessian.regress(residual), -_GROWTH * limit, _GROWTH * limit)
        if "rounding" in self.steps and not keep_weights:
            scales = scales_for(unit * (clip_for_few_levels(wanted, limit) if limit < 127 else wanted))
            if plan.per_channel(op):
                scales = scales * hessian.best_stretch(wanted * (unit / scales[..., None]), limit)
            integers = hessian.round(wanted * (unit / scales[..., None]), limit).astype(np.int8)
        else:
            real = matrix if wanted is weights else wanted * unit
            scales = scales_for(real)
            integers = round_to_nearest(real, scales, dtype)
        drift = hessian.mean_output(weights - integers * (scales[..., None] / unit))
        if "correction" in self.steps:
            drift += residual.mean(1)
        return IntegerWeights(integers, scales, bias + drift * (unit[..., 0].astype(np.float64) * input_scale))
