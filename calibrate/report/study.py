"""The two models under comparison, and how to run either on the float model's samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from calibrate.collect.probe import expose
from calibrate.data import Sample, Samples
from calibrate.refine.pooling import split_pools_like
from calibrate.report.pairing import Pair, Pairing, pair_up
from calibrate.rules.rule import Table
from calibrate.rules.work import Work
from calibrate.runtime.runnable import Episode, Runnable
from calibrate.runtime.workers import Shard, Workers
from calibrate.targets import target_for
from qtools.dtypes import Array
from qtools.graph import Model
from qtools.graph.edit import name_uniquely

R = TypeVar("R")

VALUES_READ = 1 << 15  # of one tensor in one sample
_SQUARABLE = 1e15  # stands for infinity in float32


@dataclass(frozen=True)
class Side:
    """One model, addressed by the float model's graph numbers and tensor names."""

    runnable: Runnable
    graphs: Mapping[int, int]
    inputs: Mapping[str, str]
    shown: Mapping[str, str]

    def revealing(self, shown: Mapping[str, str]) -> "Side":
        return replace(self, runnable=expose(self.runnable, set(shown.values())).runnable, shown=shown)

    def open(self, samples: Samples) -> Callable[[Sample], dict[str, Array]]:
        """A function from a sample to the shown tensors, in their stored type."""
        runner = self.runnable.open(lambda indices: map(self._own, samples.read(indices)))

        def run(sample: Sample) -> dict[str, Array]:
            own = self._own(sample)
            outputs = self.runnable.model.graphs[own.graph].outputs
            values = {tensor.name: value for tensor, value in zip(outputs, runner.visit(own), strict=True)}
            return {name: values[own_name] for name, own_name in self.shown.items() if own_name in values}

        return run

    def open_real(self, samples: Samples) -> Callable[[Sample], dict[str, Array]]:
        """The same in real units, and for episodes too."""
        runner = self.runnable.open(lambda indices: map(self._own, samples.read(indices)))

        def run(sample: Sample) -> dict[str, Array]:
            values = runner.outputs(self._own(sample))
            return {name: values[own_name] for name, own_name in self.shown.items() if own_name in values}

        return run

    def _own(self, sample: Sample) -> Sample:
        if isinstance(sample, Episode):
            carried = {self.shown[output]: self.inputs[input] for output, input in sample.carried.items()}
            runs = [self._own(run) for run in sample.runs]
            return Episode(sample.index, self.graphs[sample.graph], {}, runs, carried, self.shown[sample.shown])
        feed = {self.inputs[name]: values for name, values in sample.feed.items()}
        return Sample(sample.index, self.graphs[sample.graph], feed)


@dataclass(frozen=True)
class Study:
    original: Side  # both show their outputs
    quantized: Side
    pairing: Pairing
    table: Table
    samples: Samples
    next_tokens: Sequence[Array] = ()  # as `Reference.next_tokens`

    @staticmethod
    def of(original: Model, quantized: Model, feedback: Mapping[str, str] | None = None) -> "Study":
        """As yet without samples. It changes both models; `original` is plain float."""
        table, feedback = target_for(original.format).table, feedback or {}
        split_pools_like(original, quantized, table)
        pairing = pair_up(original, quantized, table)  # first: names made up here prove nothing
        name_uniquely(original)
        name_uniquely(quantized)
        inputs, outputs = ({a.name: b.name for a, b in ends.items()} for ends in (pairing.inputs, pairing.outputs))
        ours = Side(
            Runnable(original, feedback=feedback),
            {index: index for index in pairing.graphs},
            {name: name for name in inputs},
            {name: name for name in outputs},
        )
        their_feedback = {outputs[output]: inputs[input] for output, input in feedback.items()}
        theirs = Side(Runnable(quantized, feedback=their_feedback), pairing.graphs, inputs, outputs)
        return Study(ours, theirs, pairing, table, Samples([], None, []))

    @cached_property
    def work(self) -> Work:
        return Work.of(self.original.runnable.model, self.table, list(self.pairing.graphs))

    @property
    def runs_in_a_sample(self) -> int:
        first = next(self.samples.read([0]))
        return len(first.runs) if isinstance(first, Episode) else 1

    def spread(self, indices: Shard, count: int) -> list[int]:
        """Evenly spaced within each signature."""
        graphs = np.array([self.samples.graph_of(index) for index in indices])
        groups = (np.asarray(indices)[graphs == graph] for graph in self.pairing.graphs)
        return sorted({int(i) for g in groups if g.size for i in g[np.linspace(0, g.size - 1, count, dtype=int)]})

    @property
    def pairs(self) -> list[Pair]:
        return self.pairing.pairs

    def map(
        self, workers: Workers, start: Callable[..., Callable[[Shard], R]], indices: Shard, label: str
    ) -> Iterator[R]:
        """As `Workers.map`; `start` is given this study."""
        return workers.map(partial(start, self), indices, label, in_order=self.original.runnable.is_stream)

    def open_original(self) -> Callable[[Sample], dict[str, Array]]:
        return self.original.revealing({pair.name: pair.name for pair in self.pairs}).open(self.samples)

    def open_quantized(self) -> Callable[[Sample], dict[str, Array]]:
        return self.quantized.revealing({pair.name: pair.quantized.name for pair in self.pairs}).open(self.samples)

    def comparable(self, ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Iterator[tuple[Pair, Array, Array]]:
        for pair in self.pairs:
            if pair.name in ours and ours[pair.name].size and ours[pair.name].shape == theirs[pair.name].shape:
                yield pair, pair.expected(ours[pair.name]), theirs[pair.name]


def some_rows(pair: Pair, seed: int, *tensors: Array) -> list[Array]:
    """The same [positions, channels] of each: all of a small tensor, a random part of a large one."""
    tables = [values.reshape(-1, values.shape[-1]) if pair.is_logits else pair.rows(values) for values in tensors]
    count, width = tables[0].shape
    if count * width <= VALUES_READ:
        return tables
    chosen = np.random.default_rng(seed).choice(count, max(VALUES_READ // width, 1), replace=False)
    return [table[chosen] for table in tables]


def bounded(values: Array) -> Array:
    return np.asarray(np.fmin(np.fmax(values, -_SQUARABLE), _SQUARABLE))


def as_read(pair: Pair, values: Array) -> Array:
    """Values as far as their readers can tell them apart; logits become probabilities."""
    values = bounded(values).clip(*pair.useful).astype(np.float64)
    if not pair.is_logits:
        return values
    weights = np.exp(values - values.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))
