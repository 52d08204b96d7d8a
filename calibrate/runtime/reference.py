"""Run models on the real runtime, in child processes, and measure them against the float model's outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from calibrate.data import Samples
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.runnable import Runnable
from calibrate.runtime.workers import Shard, Workers
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.formats import read_model
from qtools.graph import Model

Outputs = dict[str, Array]  # of one sample, in real units, by `output_labels`

EXACT_DB, POOR_DB = 200.0, 20.0  # poor is an error of a tenth of the signal


@dataclass(frozen=True)
class Reference:
    """The float model's outputs on some samples."""

    runnable: Runnable
    samples: Samples
    indices: Shard
    workers: Workers
    outputs: list[Outputs]
    known: dict[tuple[int, int, str | None], dict[str, float]] = field(default_factory=dict, init=False)

    @staticmethod
    def record(runnable: Runnable, samples: Samples, indices: Shard, workers: Workers) -> "Reference":
        try:
            outputs = list(run_model(runnable, samples, indices, workers, "Running the float model"))
        except RuntimeFailure as failure:
            raise InputError(
                f"The float model does not run: {failure}. qtools has to run it to calibrate it; "
                "export it again without the operator at fault, or check that the data suits it."
            ) from None
        return Reference(runnable, samples, indices, workers, outputs)

    def sqnr(self, content: bytes, runtime: str | None = None) -> dict[str, float]:
        """Each output's signal-to-noise ratio in dB, from running this very file."""
        key = (len(content), hash(content), runtime)
        if key not in self.known:
            self.known[key] = self._measure(content, runtime)
        return self.known[key]

    def _measure(self, content: bytes, runtime: str | None) -> dict[str, float]:
        candidate = replace(self.runnable, model=read_model(content), content=content, runtime=runtime)
        signal: dict[str, float] = {}
        noise: dict[str, float] = {}
        results = run_model(candidate, self.samples, self.indices, self.workers, "Verifying")
        for wanted, got in zip(self.outputs, results, strict=True):
            for label, values in wanted.items():
                power, error = powers(values, got[label])
                signal[label], noise[label] = signal.get(label, 0) + power, noise.get(label, 0) + error
        return {label: decibels(signal[label], noise[label]) for label in signal}


def output_labels(model: Model) -> dict[int, dict[str, str]]:
    """For each entry graph: output label -> tensor name. Several signatures put their keys in front."""
    entries = model.entry_points()
    labels: dict[int, dict[str, str]] = {}
    for entry in entries:
        prefix = f"{entry.key}/" if len(entries) > 1 else ""
        labels.setdefault(entry.graph, {prefix + key: tensor.name for key, tensor in entry.outputs.items()})
    return labels


def run_model(runnable: Runnable, samples: Samples, indices: Shard, workers: Workers, label: str) -> Iterator[Outputs]:
    for part in workers.map(partial(_start, runnable, samples), indices, label, in_order=runnable.is_stream):
        yield from part


def powers(wanted: Array, got: Array) -> tuple[float, float]:
    """Sums of squares of the signal and of the error, where the float model's value is finite."""
    if wanted.dtype.kind not in "fiub":
        return 0.0, 0.0
    finite = np.isfinite(wanted)
    signal = wanted[finite].astype(np.float64)
    # A result whose size depends on the data (WHERE, NMS) counts as all wrong when the size differs.
    error = signal - got[finite] if got.shape == wanted.shape else signal
    return float(np.square(signal).sum()), float(np.nan_to_num(np.square(error).sum(), nan=1e30, posinf=1e30))


def decibels(signal: float, noise: float) -> float:
    """Finite even for an exact result, so that it can be averaged and written as JSON."""
    return 10 * math.log10((signal + 1e-30) / (noise + 1e-30)) if noise else EXACT_DB


def _start(runnable: Runnable, samples: Samples) -> Callable[[Shard], list[Outputs]]:
    runner, labels = runnable.open(samples.read), output_labels(runnable.model)

    def run(shard: Shard) -> list[Outputs]:
        results = ((sample.graph, runner.outputs(sample)) for sample in samples.read(shard))
        return [{label: values[name] for label, name in labels[graph].items()} for graph, values in results]

    return run
