"""Fit each layer in turn to the float model's outputs, from the inputs that the quantized model really gives it."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from calibrate.candidate import Candidate
from calibrate.data import Samples
from calibrate.methods.weights import IntegerWeights
from calibrate.plan import Plan
from calibrate.refine.fitting.frontier import Frontier, values_held
from calibrate.refine.fitting.integer import fit_integer_layer
from calibrate.refine.fitting.patches import Observed, Patches
from calibrate.rewrite import nearest_weights, rewrite, set_weights
from calibrate.rules.layer import Layer
from calibrate.runtime.workers import Shard
from qtools.dtypes import Array
from qtools.graph import Op


@dataclass(frozen=True)
class Budget:
    live_values: int  # held between layers; early layers have large inputs and many patches, so get fewer samples
    fewest_samples: int  # where they fit
    most_samples: int
    patches: int
    patch_values: int


BUDGETS = {"default": Budget(40 << 20, 100, 400, 4096, 1 << 21), "max": Budget(200 << 20, 512, 4096, 32768, 1 << 24)}
_PATCHES_PER_COLUMN, _FEWEST_PATCHES, _FEWEST_SAMPLES = 3, 256, 4


def fit_layers(candidate: Candidate) -> Candidate:
    context, steps = candidate.context, candidate.context.options.steps
    # With state carried between samples, part of a graph cannot be run on its own.
    if not steps & {"rounding", "correction"} or not context.fitted or context.runnable(candidate.model).is_stream:
        return candidate
    indices: dict[int, list[int]] = {}
    for index in context.fitted:
        indices.setdefault(context.samples.graph_of(index), []).append(index)
    task = _Task(candidate.plan, context.samples, indices, steps, BUDGETS[context.options.effort])
    ops = [op for graph in indices for op, _ in task.layers(graph)]
    results = context.workers.stream(task.run, len(ops), "Fitting layers") if ops else ()
    return replace(candidate, fitted={op: weights for op, weights in zip(ops, results, strict=True) if weights})


@dataclass(frozen=True)
class _Task:
    plan: Plan
    samples: Samples
    indices: Mapping[int, Shard]  # by graph
    steps: frozenset[str]
    budget: Budget

    def layers(self, index: int) -> list[tuple[Op, Layer]]:
        graph, sets = self.plan.model.graphs[index], self.plan.weight_sets
        if any(tensor.dtype in ("resource", "variant", "string") for tensor in graph.tensors()):
            return []  # these cannot cross from one piece to the next
        computed = {*graph.inputs, *graph.producers()}
        return [
            (op, layer)
            for op in graph.ops
            if self.plan.is_integer(op) and op in sets and (layer := sets[op].layers.get(op))
            if {t for t in op.operands if not t.is_constant} == {op.input(layer.data)} <= computed
        ]

    def run(self) -> Iterator[IntegerWeights | None]:
        from threadpoolctl import threadpool_limits

        plan, rewritten, later = self.plan, rewrite(self.plan), self._later_readers()
        shared = {op: nearest_weights(plan, op) for op in plan.weight_sets if plan.is_tied(op) and plan.table.layer(op)}
        # One BLAS thread, as its sums depend on how they are split. The float model works one layer ahead instead.
        with threadpool_limits(1), ThreadPoolExecutor(1) as helper:
            for graph in self.indices:
                layers = self.layers(graph)
                quantized = Frontier(rewritten.model, graph, self.samples, self._chosen(graph))
                floating = self._float_patches(graph, layers)
                ahead = helper.submit(next, floating, None)
                for op, layer in layers:
                    choice, exact = ahead.result()  # type: ignore[misc]
                    ahead = helper.submit(next, floating, None)
                    twin, zero = rewritten.twins[op], plan.read_as[op, layer.data].zero_point
                    patches = choice.gather(quantized.inputs_of(twin, layer.data, len(choice.picks)), zero)
                    fitted = None
                    if patches.shape[1] > choice.checked and np.isfinite(exact).all():
                        others = [later.pop(other) for other in plan.sharing(op) if other in later]
                        seen = Observed(exact, patches, choice.checked)
                        fitted = fit_integer_layer(plan, op, seen, self.steps, others, shared.get(op))
                        set_weights(plan, op, twin, fitted)
                        shared |= {other: fitted for other in plan.sharing(op) if other is not op}
                    yield fitted

    def _chosen(self, graph: int) -> list[int]:
        chosen: list[int] = np.random.default_rng(0).permutation(self.indices[graph]).tolist()
        return chosen[: self.budget.most_samples]

    def _later_readers(self) -> dict[Op, Array]:
        """Shared weights are fitted where they are first read. Of the other readers, the float patches must do."""
        found: dict[Op, Array] = {}
        met: set[Op] = set()
        for graph in self.indices:
            later = []
            for op, layer in self.layers(graph):
                later += [(op, layer)] * (op in met)
                met.update(self.plan.sharing(op))
            for (op, _), (_, patches) in zip(later, self._float_patches(graph, later), strict=True):
                if patches.size and np.isfinite(patches).all():
                    found[op] = patches
        return found

    def _float_patches(self, graph: int, layers: list[tuple[Op, Layer]]) -> Iterator[tuple[Patches, Array]]:
        model, budget, indices = self.plan.model, self.budget, self._chosen(graph)
        frontier = Frontier(model, graph, self.samples, indices)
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
