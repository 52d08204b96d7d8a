"""The outputs' figures over every sample, from running the two models as they are."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from calibrate.data import Sample
from calibrate.methods.answers import THRESHOLDS, answers
from calibrate.methods.predictions import compare_predictions, language_figures
from calibrate.report.study import Study
from calibrate.report.tally import Tally
from calibrate.runtime.detections import Detections
from calibrate.runtime.reference import Outputs, decibels, output_labels, powers
from calibrate.runtime.workers import Shard, Workers
from qtools.dtypes import Array
from qtools.graph import Tensor

Row = dict[str, Any]
Metric = Callable[[Outputs, Outputs], float]

_MOST_SLICES = 128
_WORST_KEPT = 16
_NEGLIGIBLE = 1e-3  # of a sample's largest value; any error is countless times a probability of 1e-40
_Z_95 = 1.96
_ALL = "\0"  # holds the figures that belong to no one output


@dataclass(frozen=True)
class Scores:
    outputs: list[Row]
    slices: list[Row]
    worst_samples: list[Row]
    classes: list[Row]
    accuracy: Row | None
    metric: float | None
    tensors: dict[str, Tensor]  # the float model's, by output label
    signals: dict[str, float]  # mean power in a sample, by tensor name
    language: Row | None


def score_outputs(study: Study, indices: Shard, workers: Workers, metric: Metric | None) -> Scores:
    total, metric_sum = Tally(), 0.0
    for part, pairs in study.map(workers, partial(_start, keep=metric is not None), indices, "Comparing outputs"):
        total.absorb(part)
        if metric:  # called here, so that it need not be picklable
            metric_sum += sum(float(metric(*pair)) for pair in pairs)
    sums, tensors = total.by_name(), _output_tensors(study)
    overall = sums.pop(_ALL)
    sums = {label: sums[label] for label in tensors if label in sums}
    worst = [
        {"index": index, "sample": study.samples.describe(index), "output": label, "sqnr_db": sqnr, "mse": mse}
        | {"outside_input_range": outside}
        for mse, index, label, sqnr, outside in overall["worst"]
    ]
    return Scores(
        [_output_row(label, found) for label, found in sums.items()],
        [row for label, found in sums.items() for row in _slice_rows(label, found, tensors[label])],
        worst,
        *_by_class(overall),
        metric_sum / len(indices) if metric else None,
        tensors,
        {tensors[label].name: found["signal"] / found["runs"] for label, found in sums.items()},
        language_figures(overall["predictions"][None] / overall["tokens"]) | {"tokens": int(overall["tokens"])}
        if study.next_tokens
        else None,
    )


def _output_tensors(study: Study) -> dict[str, Tensor]:
    by_name = {tensor.name: tensor for tensor in study.pairing.outputs}
    labels = output_labels(study.original.runnable.model)
    return {label: by_name[name] for named in labels.values() for label, name in named.items()}


def _start(study: Study, keep: bool) -> Callable[[Shard], tuple[Tally, list[tuple[Outputs, Outputs]]]]:
    run_original, run_quantized, tensors = (
        study.original.open_real(study.samples),
        study.quantized.open_real(study.samples),
        _output_tensors(study),
    )
    labels, model = study.samples.labels, study.original.runnable.model
    detections = Detections.of(model, output_labels(model))
    batch = 0 if labels is None or labels.min() < 0 else len(labels) // len(study.samples)
    classes = int(labels.max()) + 1 if labels is not None else 0

    def score(shard: Shard) -> tuple[Tally, list[tuple[Outputs, Outputs]]]:
        tally, kept = Tally(), []
        for sample in study.samples.read(shard):
            ours, theirs = run_original(sample), run_quantized(sample)
            wanted = {label: ours[t.name] for label, t in tensors.items() if t.name in ours}
            got = {n: theirs[tensors[n].name] for n in wanted}
            got = detections.align(wanted, got)[0]
            numeric = [label for label, values in wanted.items() if values.dtype.kind in "fiub"]
            errors = [(*_score(tally, n, tensors[n], wanted[n], got[n]), n) for n in numeric]
            mse, sqnr, label = min(errors, key=lambda error: error[1], default=(0.0, 0.0, ""))
            tally.put(_ALL, _worst, worst=[(mse, sample.index, label, sqnr, _outside(study, sample))])
            if labels is not None and batch:
                truth = labels[sample.index * batch : (sample.index + 1) * batch]
                _count_hits(tally, {n: (wanted[n], got[n]) for n in numeric}, truth, classes)
            if study.next_tokens:
                compared = compare_predictions(wanted[label], got[label], study.next_tokens[sample.index])
                tally.put(_ALL, predictions=compared.sum(0), tokens=len(compared))
            kept += [(wanted, got)] if keep else []
        return tally, kept

    return score


def _worst(ours: list[Any], theirs: list[Any]) -> list[Any]:
    return sorted(ours + theirs, key=lambda entry: (-entry[0], entry[1]))[:_WORST_KEPT]


def _outside(study: Study, sample: Sample) -> float:
    """The share of the sample's values that its encodings cannot hold."""
    count = outside = 0
    for pair in study.pairs:
        if pair.op is None and pair.encoding and pair.name in sample.feed:
            values, (low, high), step = sample.feed[pair.name], pair.limits, pair.encoding[0]
            count += values.size
            outside += int(np.count_nonzero((values < low - step) | (values > high + step)))
    return outside / max(count, 1)


def _slice_axis(tensor: Tensor) -> int | None:
    """The last axis; if that is long, as in a detector's [1, 84, 8400], the last short one."""
    sizes = tensor.shape_signature or tensor.shape
    return next(
        (axis for axis in range(len(sizes))[:0:-1] or range(len(sizes)) if 2 <= sizes[axis] <= _MOST_SLICES), None
    )


def _score(tally: Tally, label: str, tensor: Tensor, wanted: Array, got: Array) -> tuple[float, float]:
    """Returns this sample's MSE and SQNR."""
    signal, noise = powers(wanted, got)
    finite = np.isfinite(wanted)
    got = np.nan_to_num(got, posinf=1e15, neginf=-1e15, nan=1e15) if got.shape == wanted.shape else 0 * finite
    want, have = (np.where(finite, values, 0).astype(np.float64) for values in (wanted, got))
    error, size, count = np.abs(have - want), np.abs(want), int(finite.sum())
    tally.put(label, signal=signal, noise=noise, runs=1, count=count, absolute=error.sum())
    sizable = size > _NEGLIGIBLE * size.max(initial=0)
    tally.put(label, relative=(error[sizable] / size[sizable]).sum(), nonzero=np.count_nonzero(sizable))
    tally.put(label, overlap=np.vdot(want, have), power=np.vdot(have, have))
    tally.put(label, np.maximum, peak=error.max(initial=0), high=want.max(initial=-np.inf))
    tally.put(label, np.minimum, low=want.min(initial=np.inf))
    if want.size and want.ndim and want.shape[-1] > 1 and wanted.dtype.kind == "f":
        top = want.argmax(-1)[..., None]
        chosen = np.take_along_axis(have, top, -1)
        rank = ((have > chosen) | ((have == chosen) & (np.arange(want.shape[-1]) < top))).sum(-1)
        tally.put(
            label, rows=rank.size, top1=(rank == 0).sum(), **({"top5": (rank < 5).sum()} if want.shape[-1] > 5 else {})
        )
    axis = _slice_axis(tensor)
    if axis is not None and want.size and want.ndim == len(tensor.shape) and want.shape[axis] == tensor.shape[axis]:
        others = tuple(n for n in range(want.ndim) if n != axis)
        tally.put(label, slice_signal=np.square(want).sum(others), slice_noise=np.square(error).sum(others))
        tally.put(label, np.minimum, slice_low=want.min(others))
        tally.put(label, np.maximum, slice_high=want.max(others))
    return noise / max(count, 1), decibels(signal, noise)


def _count_hits(tally: Tally, outputs: Mapping[str, tuple[Array, Array]], truth: Array, classes: int) -> None:
    """On the first output that has one row of class scores, or one probability, for each label."""
    for wanted, got in outputs.values():
        width = wanted.size // len(truth)
        is_rows = wanted.shape == got.shape and wanted.size == width * len(truth) and width in (1, *wanted.shape[-1:])
        if is_rows and wanted.dtype.kind == "f" and width and classes <= max(width, 2):
            counts = []
            for threshold in THRESHOLDS:
                before, after = (answers(values.reshape(-1, width), threshold) == truth for values in (wanted, got))
                cases = (truth, truth[before], truth[before & ~after], truth[after & ~before])  # seen, right, lost, won
                counts.append([np.bincount(found, minlength=classes) for found in cases])
            tally.put(_ALL, hits=np.array(counts))
            return


def _output_row(label: str, sums: Row) -> Row:
    def ratio(top: str, bottom: float) -> float | None:
        return float(sums[top] / bottom) if top in sums and bottom > 0 else None

    return {
        "name": label,
        "sqnr_db": decibels(sums["signal"], sums["noise"]),
        "mse": ratio("noise", sums["count"]),
        "mae": ratio("absolute", sums["count"]),
        "mape": ratio("relative", sums["nonzero"]),
        "peak_error": ratio("peak", sums["high"] - sums["low"]),
        "cosine": ratio("overlap", math.sqrt(sums["signal"] * sums["power"])),
        "top1_agreement": ratio("top1", sums.get("rows", 0)),
        "top5_agreement": ratio("top5", sums.get("rows", 0)),
    }


def _slice_rows(label: str, sums: Row, tensor: Tensor) -> list[Row]:
    figures = (sums.get(f"slice_{key}", ()) for key in ("signal", "noise", "low", "high"))
    return [
        {"output": label, "axis": _slice_axis(tensor), "index": index, "sqnr_db": decibels(signal, noise)}
        | {"min": float(low), "max": float(high)}
        for index, (signal, noise, low, high) in enumerate(zip(*figures, strict=True))
    ]


def _by_class(sums: Row) -> tuple[list[Row], Row | None]:
    if "hits" not in sums:
        return [], None
    counts = max(sums["hits"], key=lambda by_threshold: by_threshold[1].sum())
    rows = [{"label": label} | _accuracy(*found) for label, found in enumerate(counts.T.tolist()) if found[0]]
    seen, right, lost, won = counts.sum(1).tolist()
    # Agresti and Min's interval for paired proportions, which holds when few answers differ.
    middle = (won - lost) / (seen + 2)
    reach = _Z_95 * math.sqrt(won + lost + 1 - (won - lost) * middle) / (seen + 2)
    interval = {"change_low": max(middle - reach, -1), "change_high": min(middle + reach, 1)}
    return sorted(rows, key=lambda row: row["change"]), _accuracy(seen, right, lost, won) | interval


def _accuracy(seen: int, right: int, lost: int, won: int) -> Row:
    return {
        "samples": seen,
        "float_accuracy": right / seen,
        "quantized_accuracy": (right - lost + won) / seen,
        "change": (won - lost) / seen,
    }
