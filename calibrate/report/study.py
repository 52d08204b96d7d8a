"""The two models under comparison, and how to run either on the float model's samples."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from calibrate.collect.probe import expose
from calibrate.data import Sample, Samples
from calibrate.report.pairing import Pair, Pairing
from calibrate.rules.rule import Table
from calibrate.runtime.runnable import Runnable
from calibrate.runtime.workers import Shard, Workers
from qtools.dtypes import Array

R = TypeVar("R")

_VALUES_READ = 1 << 15  # of one tensor in one sample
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

    def _own(self, sample: Sample) -> Sample:
        feed = {self.inputs[name]: values for name, values in sample.feed.items()}
        return Sample(sample.index, self.graphs[sample.graph], feed)


@dataclass(frozen=True)
class Study:
    original: Side  # both show their outputs
    quantized: Side
    pairing: Pairing
    table: Table
    samples: Samples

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
    if count * width <= _VALUES_READ:
        return tables
    chosen = np.random.default_rng(seed).choice(count, max(_VALUES_READ // width, 1), replace=False)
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
