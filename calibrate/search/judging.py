"""Whether a model meets the goal, with a margin for data that it has not seen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrate.candidate import Candidate
from calibrate.context import Context
from calibrate.methods.answers import THRESHOLDS, answers
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.reference import Outputs, Reference, decibels, powers, run_model
from calibrate.runtime.workers import Shard
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.formats import read_model

# In standard errors. Another data set scatters as much as this one, and the search favours lucky assignments.
_SQNR_MARGIN, _DROP_MARGIN = 3.0, 2.0
_UNSEEN_SAMPLES = 8  # the error of this many is allowed for: a few samples may all miss the rare one that clips
_LARGEST_GUESS_DB = 12.0
_WORK_ON_MORE, _MOST_MORE = 2e10, 1000  # multiply-accumulates, samples


@dataclass(frozen=True)
class Verdict:
    met: bool  # on these samples
    surplus: float  # about how many dB of SQNR are to spare after the margin; negative if they are lacking
    figures: str
    errors: Mapping[int, float] = field(default_factory=dict)  # squared, by sample


def with_more_samples(reference: Reference, context: Context, work: float) -> list[Reference]:
    """Where a few samples make most of the error, as after a softmax, a small held-out set may hold none of them and
    show no spread. So the goal must also hold on as many of the other calibration samples as are quick to run."""
    if reference.samples is not context.samples or reference.runnable.is_stream:
        return [reference]
    others = sorted(set(context.fitted or range(len(context.samples))) - set(reference.indices))
    more = context.spread(others, min(int(_WORK_ON_MORE // work) + 1, _MOST_MORE))
    if len(more) <= len(reference.indices):
        return [reference]
    return [reference, Reference.record(reference.runnable, context.samples, more, reference.workers)]


def judge(candidate: Candidate, references: Sequence[Reference]) -> Verdict:
    """The figures are the first reference's; the others can only lower the surplus."""
    verdicts = [_judge_one(candidate, reference) for reference in references]
    return replace(verdicts[0], surplus=min(verdict.surplus for verdict in verdicts), errors=verdicts[-1].errors)


def _judge_one(candidate: Candidate, reference: Reference) -> Verdict:
    options = candidate.context.options
    try:
        runtime = candidate.context.runtime_for(candidate.model)
        got = run_candidate(candidate, reference, reference.indices, "Checking the goal", runtime)
    except RuntimeFailure as failure:
        return Verdict(False, -1000.0, f"no result, as {failure}")
    parts = [] if options.min_sqnr is None else [judge_sqnr(reference.outputs, got, options.min_sqnr)]
    if options.max_drop is not None:
        labels, before, after = _labels(reference), _scores(reference.outputs), _scores(got)
        threshold = max(THRESHOLDS, key=lambda threshold: (answers(before, threshold) == labels).sum())
        hits = (answers(scores, threshold) == labels for scores in (before, after))
        parts.append(judge_drop(next(hits), next(hits), options.max_drop))
    figures = " and ".join(part.figures for part in parts) + f" on {len(got)} samples"
    errors = dict(zip(reference.indices, map(_error, reference.outputs, got), strict=True))
    return Verdict(all(p.met for p in parts), min((p.surplus for p in parts), default=0), figures, errors)


def _error(wanted: Outputs, got: Outputs) -> float:
    return sum(powers(values, got[label])[1] for label, values in wanted.items())


def run_candidate(
    candidate: Candidate, reference: Reference, indices: Shard, label: str, runtime: str | None = None
) -> list[Outputs]:
    runnable = replace(
        reference.runnable, model=read_model(candidate.content), content=candidate.content, runtime=runtime
    )
    wanted = dict(zip(reference.indices, reference.outputs, strict=True))
    results = zip(indices, run_model(runnable, reference.samples, indices, reference.workers, label), strict=True)
    return [reference.detections.align(wanted[index], got)[0] for index, got in results]


def sample_powers(wanted: Sequence[Outputs], got: Sequence[Outputs]) -> list[Array]:
    """For each output, [samples, 2]: the power of the signal and of the error."""
    rows: dict[str, list[tuple[float, float]]] = {}
    for exact, result in zip(wanted, got, strict=True):
        for label, values in exact.items():
            rows.setdefault(label, []).append(powers(values, result[label]))
    return [np.array(pairs) for pairs in rows.values()]


def judge_sqnr(wanted: Sequence[Outputs], got: Sequence[Outputs], goal: float) -> Verdict:
    measured = [(decibels(*pairs.sum(0)), _sqnr_margin(pairs)) for pairs in sample_powers(wanted, got)]
    worst, safe = min(sqnr for sqnr, _ in measured), min(sqnr - margin for sqnr, margin in measured)
    return Verdict(worst >= goal, safe - goal, f"SQNR {worst:.1f} dB (goal {goal:g}, margin {worst - safe:.1f})")


def judge_drop(float_hits: Array, hits: Array, goal: float) -> Verdict:
    losses = 100 * (float_hits.astype(np.float64) - hits)
    drop, margin = float(losses.mean()), _DROP_MARGIN * float(losses.std()) / math.sqrt(len(losses))
    # Answers flip in proportion to the error's amplitude. Half a sample keeps the ratio finite.
    grain = 50 / len(losses)
    surplus = 20 * math.log10((max(goal, 0) + grain) / (max(drop + margin, 0) + grain))
    surplus = min(max(surplus, -_LARGEST_GUESS_DB), _LARGEST_GUESS_DB)
    figures = (
        f"a top-1 drop of {drop:.2f} points from {100 * float_hits.mean():.2f}% (goal {goal:g}, margin {margin:.2f})"
    )
    return Verdict(drop <= goal, surplus if drop + margin <= goal else min(surplus, -0.1), figures)


def _sqnr_margin(pairs: Array) -> float:
    """From the standard error of a ratio of sums."""
    count, means = len(pairs), pairs.mean(0)
    if not means.all():
        return 0.0
    error = float(np.diff(pairs / means).std()) / math.sqrt(max(count - 1, 1))
    return 10 * math.log10(1 + max(_SQNR_MARGIN * error, _UNSEEN_SAMPLES / count))


def _labels(reference: Reference) -> Array:
    labels, first = reference.samples.labels, next(iter(reference.outputs[0].values()))
    assert labels is not None
    rows = -(-len(labels) // len(reference.samples))
    columns = first.shape[-1] if first.ndim else 1
    same_outputs = all(outputs.keys() == reference.outputs[0].keys() for outputs in reference.outputs)
    if first.size != rows * columns or not same_outputs or not 0 <= labels.min() <= labels.max() < max(columns, 2):
        raise InputError(
            f"--max-drop needs a classifier whose first output has a score for each class, but that output has shape "
            f"{list(first.shape)} and the labels run from {labels.min()} to {labels.max()}. Check the labels, or use "
            "--min-sqnr."
        )
    return np.resize(labels, (len(reference.samples), rows))[list(reference.indices)].ravel()


def _scores(outputs: Sequence[Outputs]) -> Array:
    scores = np.concatenate([np.atleast_2d(next(iter(sample.values()))) for sample in outputs])
    return scores.reshape(-1, scores.shape[-1])
