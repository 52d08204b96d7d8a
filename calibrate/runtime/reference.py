"""Run models on the real runtime, in child processes, and measure them against the float model's outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from calibrate.data import Samples
from calibrate.methods.answers import compare_rows
from calibrate.methods.columns import Columns
from calibrate.methods.predictions import compare_predictions, language_figures
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.detections import Detections
from calibrate.runtime.runnable import Runnable
from calibrate.runtime.timing import Timing
from calibrate.runtime.workers import Shard, Workers
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.formats import read_model
from qtools.graph import Model

Outputs = dict[str, Array]  # of one sample, in real units, by `output_labels`

EXACT_DB, POOR_DB = 200.0, 20.0  # poor is an error of a tenth of the signal


@dataclass(frozen=True)
class Measurement:
    powers: dict[str, Array]  # for each output, [samples, 2]: of the signal and of the error
    language: dict[str, float] | None = None
    columns: dict[str, Columns] = field(default_factory=dict)
    agreeing: int = 0  # of a detector's boxes
    detections: int = 0
    timing: Timing | None = None
    likeness: dict[str, Array] = field(default_factory=dict)  # for each output, the means of `compare_rows`

    @property
    def sqnr(self) -> dict[str, float]:
        """Each output's signal-to-noise ratio in dB."""
        return {label: decibels(*pairs.sum(0)) for label, pairs in self.powers.items()}

    @property
    def sqnr_db(self) -> float:
        return min(self.sqnr.values(), default=EXACT_DB)

    @property
    def worst_part(self) -> float:
        """As `sqnr_db`, or that of a column which the rest of its output dwarfs."""
        return min([self.sqnr_db, *(sqnr for own in self.columns.values() for sqnr in own.dwarfed().values())])

    @property
    def score(self) -> float:
        """In dB, by what the task cares about."""
        return decibels(1, self.language["kl"]) if self.language else self.sqnr_db


@dataclass(frozen=True)
class Reference:
    """The float model's outputs on some samples."""

    runnable: Runnable
    samples: Samples
    indices: Shard
    workers: Workers
    outputs: list[Outputs]
    next_tokens: Sequence[Array] = ()  # of a language model: what really follows, for each row of each sample's logits
    known: dict[tuple[int, int, str | None], Measurement] = field(default_factory=dict, init=False)
    inner_values: dict[tuple[int, int], dict[str, list[Array]]] = field(default_factory=dict, init=False)  # of a file

    @staticmethod
    def record(runnable: Runnable, samples: Samples, indices: Shard, workers: Workers) -> "Reference":
        try:
            outputs = list(run_model(runnable, samples, indices, workers, "Running the float model"))
        except RuntimeFailure as failure:
            failure.unless_killed()
            raise InputError(
                f"The float model does not run: {failure}. qtools has to run it to calibrate it; "
                "export it again without the operator at fault, or check that the data suits it."
            ) from None
        return Reference(runnable, samples, indices, workers, outputs)

    def only(self, indices: Shard) -> "Reference":
        outputs = dict(zip(self.indices, self.outputs, strict=True))
        return replace(self, indices=indices, outputs=[outputs[index] for index in indices])

    @cached_property
    def detections(self) -> Detections:
        return Detections.of(self.runnable.model, output_labels(self.runnable.model))

    def sqnr(self, content: bytes, runtime: str | None = None) -> dict[str, float]:
        return self.measure(content, runtime).sqnr

    def measure(self, content: bytes, runtime: str | None = None) -> Measurement:
        """From running this very file."""
        key = (len(content), hash(content), runtime)
        if key not in self.known:
            self.known[key] = self.measure_model(read_model(content), content, runtime)
        return self.known[key]

    def measure_model(self, model: Model, content: bytes | None = None, runtime: str | None = None) -> Measurement:
        runnable = replace(self.runnable, model=model, content=content, runtime=runtime)
        return self.compare(run_model(runnable, self.samples, self.indices, self.workers, "Verifying"))

    def compare(self, results: Iterable[Outputs]) -> Measurement:
        rows: dict[str, list[tuple[float, float]]] = {}
        columns: dict[str, Columns] = {}
        likeness: dict[str, list[Array]] = {}
        predictions, found, timings = [], np.zeros(2, int), []
        for index, wanted, given in zip(self.indices, self.outputs, results, strict=True):
            got, *counts = self.detections.align(wanted, given)
            found += counts
            timings.append(getattr(given, "timing", None))
            for label, values in wanted.items():
                rows.setdefault(label, []).append(powers(values, got[label]))
                if (alike := compare_rows(values, got[label])) is not None:
                    likeness.setdefault(label, []).append(alike)
                if (own := Columns.of(values, got[label])) and columns.setdefault(label, own) is not own:
                    columns[label].add(own)
            if self.next_tokens:
                ((label, logits),) = wanted.items()
                predictions.append(compare_predictions(logits, got[label], self.next_tokens[index]))
        language = language_figures(np.concatenate(predictions)) if predictions else None
        means = {label: np.mean(own, axis=0) for label, own in likeness.items()}
        by_output = {label: np.array(pairs) for label, pairs in rows.items()}
        return Measurement(by_output, language, columns, int(found[0]), int(found[1]), _quickest(timings), means)


class _Timed(Outputs):
    timing: Timing


def timing_of(results: Iterable[Outputs]) -> Timing | None:
    return _quickest([getattr(outputs, "timing", None) for outputs in results])


def _quickest(timings: Sequence[Timing | None]) -> Timing | None:
    """Other work on the machine only ever adds to a time."""
    return min(filter(None, timings), key=lambda timing: timing.seconds or math.inf, default=None)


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
        results: list[Outputs] = []
        for sample in samples.read(shard):
            values = runner.outputs(sample)
            outputs = _Timed({label: values[name] for label, name in labels[sample.graph].items() if name in values})
            outputs.timing = runner.timing(is_timed=sample.graph == samples.graph_of(0))
            results.append(outputs)
        return results

    return run
