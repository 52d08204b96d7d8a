"""Each layer's share of the output error, by experiment: take the quantized model's values up to that layer, and
run the rest in float. The output error grows from nothing to the whole as the layer moves along."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from calibrate.report.alignment import Culprits
from calibrate.report.layers import Layer
from calibrate.report.study import Study, as_read
from calibrate.report.tally import Tally, merged
from calibrate.runtime import Session, open_session
from calibrate.runtime.reference import decibels, powers
from calibrate.runtime.workers import Shard, Workers
from qtools.dtypes import Array
from qtools.graph import Graph, Model, Op
from qtools.graph.edit import cut

_UNCHANGED_DB = 100

Values = dict[str, Array]


def apportion(
    study: Study, layers: list[Layer], indices: Shard, workers: Workers, signals: Mapping[str, float]
) -> None:
    """Set each layer's `own_sqnr_db` and `share`. `signals` is each output tensor's mean power."""
    sums = merged(study.map(workers, _start, indices, "Tracing the error"))
    added: dict[Layer, float] = {}
    for graph in study.pairing.graphs:
        traced = [layer for layer in layers if layer.pair.graph == graph and layer.name in sums]
        outputs = study.original.runnable.model.graphs[graph].outputs
        weights = np.array([1 / signals[t.name] if signals.get(t.name) else 0 for t in outputs])
        errors = np.array([sums[layer.name]["output_noise"] @ weights / sums[layer.name]["runs"] for layer in traced])
        # Only error that lasts counts: later layers may have been fitted to cancel some.
        lasting = np.minimum.accumulate(errors[::-1])[::-1]
        added.update(zip(traced, np.diff(lasting, prepend=0).tolist(), strict=True))
    total = sum(added.values())
    for layer, error in added.items():
        layer.share = error / total if total else 0.0
        layer.own_sqnr_db = decibels(sums[layer.name]["signal"], sums[layer.name]["noise"])


def estimate_culprit(layers: list[Layer]) -> Layer:
    """Without experiments: the layer across which the error, relative to the signal, lastingly grows most."""
    errors = np.array([10 ** (-layer.below_signal("noise") / 10) for layer in layers])
    growth = np.diff(np.minimum.accumulate(errors[::-1])[::-1], prepend=0)
    # Probabilities and outputs magnify whatever error reaches them.
    is_inner = [not (layer.pair.is_logits or layer.pair.is_end) for layer in layers]
    position = int(np.argmax(growth * is_inner if np.any(growth * is_inner) else growth))
    layers[position].own_sqnr_db = decibels(1, float(growth[position]))
    return layers[position]


def pass_back(study: Study, layers: list[Layer], culprits: Culprits) -> None:
    """A bad scale may do its harm where it is read or inherited. Give that share to the layer that it belongs to."""
    by_tensor = {layer.pair.original: layer for layer in layers}
    for layer in reversed(layers):
        op, owner = layer.pair.op, None
        if layer.pair in culprits:
            culprit, factor = culprits[layer.pair]
            if owner := by_tensor.get(culprit.original):
                owner.wrong_by = factor
        elif op and (rule := study.table.get(op)) and rule.shares_encoding and not rule.joins:
            source = by_tensor.get(op.operands[0])
            owner = source if source and source.is_wide and source.pair.encoding == layer.pair.encoding else None
        if owner and owner is not layer and layer.share:
            owner.share, layer.share = (owner.share or 0) + layer.share, 0.0


@dataclass
class _Pieces:
    """A float graph that can be run from any operator on: singly up to the next block, then a block at a time."""

    model: Model
    graph: Graph
    sessions: dict[range, tuple[Graph, Session]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.block = math.isqrt(len(self.graph.ops)) + 1
        self.last_read = {tensor: n for n, op in enumerate(self.graph.ops) for tensor in op.operands}
        self.last_read |= dict.fromkeys(self.graph.outputs, len(self.graph.ops))

    def run(self, span: range, values: Values) -> None:
        ops = [op for op in self.graph.ops[span.start : span.stop] if not _holds_state(op)]
        if span not in self.sessions:
            needed = [t for op in ops for t in op.outputs if len(span) == 1 or self.last_read.get(t, 0) >= span.stop]
            if not needed:
                return
            piece = cut(self.model, ops, needed)
            self.sessions[span] = piece.graphs[0], open_session(piece)
        graph, session = self.sessions[span]
        results = session.run({tensor.name: values[tensor.name] for tensor in graph.inputs})
        values.update(zip((tensor.name for tensor in graph.outputs), results, strict=True))

    def finish(self, position: int, values: Values) -> list[Array]:
        values = dict(values)
        while position < len(self.graph.ops):
            span = range(position, position + (1 if position % self.block else self.block))
            span = range(position, min(span.stop, len(self.graph.ops)))
            self.run(span, values)
            position = span.stop
        return [t.values if t.is_constant else values[t.name] for t in self.graph.outputs]

    def walk(self, values: Values) -> Iterator[tuple[int, str]]:
        """Compute each tensor in turn, and yield its name and the next operator's position."""
        yield from ((0, tensor.name) for tensor in self.graph.inputs)
        for position, op in enumerate(self.graph.ops):
            self.run(range(position, position + 1), values)
            yield from ((position + 1, tensor.name) for tensor in op.outputs)


def _holds_state(op: Op) -> bool:
    """Such an operator cannot be run twice; its results are taken from the float model's own run."""
    return not op.outputs or any(tensor.dtype == "resource" for tensor in [*op.operands, *op.outputs])


def _start(study: Study) -> Callable[[Shard], Tally]:
    model, pairs = study.original.runnable.model, {pair.name: pair for pair in study.pairs}
    pieces = {index: _Pieces(model, model.graphs[index]) for index in study.pairing.graphs}
    given = [t for op in model.ops() if _holds_state(op) for t in op.outputs if t.dtype != "resource"]
    names = [tensor.name for tensor in [*given, *study.pairing.inputs] if tensor.dtype != "string"]
    run_original, run_quantized = (
        study.original.revealing({n: n for n in names}).open(study.samples),
        study.open_quantized(),
    )

    def trace(shard: Shard) -> Tally:
        tally = Tally()
        for sample in study.samples.read(shard):
            graph, values, stored = pieces[sample.graph], sample.feed | run_original(sample), run_quantized(sample)
            wanted = graph.finish(0, values)
            output_noise = np.zeros(len(wanted))
            for position, name in graph.walk(values):
                if (pair := pairs.get(name)) and values[name].size and values[name].shape == stored[name].shape:
                    exact = pair.expected(values[name])
                    values[name] = pair.in_float_units(np.asarray(pair.real(stored[name])))
                    signal, noise = _powers(as_read(pair, exact), as_read(pair, values[name]))
                    if decibels(signal, noise) < _UNCHANGED_DB:
                        output_noise = _noises(wanted, graph.finish(position, values))
                    tally.put(name, signal=signal, noise=noise, output_noise=output_noise, runs=1)
        return tally

    return trace


def _powers(wanted: Array, got: Array) -> tuple[float, float]:
    error = got - wanted
    return float(np.vdot(wanted, wanted)), float(np.vdot(error, error))


def _noises(wanted: Sequence[Array], got: Sequence[Array]) -> Array:
    return np.array([powers(*both)[1] for both in zip(wanted, got, strict=True)])
