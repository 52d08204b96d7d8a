"""The order of work in a comparison: pair, score, align, measure, trace, diagnose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from calibrate.data import DataSource, Samples, load_samples
from calibrate.dialects import dialect_of
from calibrate.options import Options
from calibrate.refine.pooling import split_pools_like
from calibrate.report.alignment import align
from calibrate.report.blame import apportion, estimate_culprit, pass_back
from calibrate.report.causes import Context, Finding
from calibrate.report.findings import diagnose, untraced_finding
from calibrate.report.layers import Layer, measure_layers
from calibrate.report.outputs import Metric, Scores, score_outputs
from calibrate.report.pairing import Pairing, pair_up
from calibrate.report.record import Report
from calibrate.report.study import Side, Study
from calibrate.report.weights import compare_weights
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.reference import Reference
from calibrate.runtime.runnable import Runnable
from calibrate.runtime.workers import Shard, Workers, available_cores
from calibrate.targets import target_for
from qtools.errors import InputError
from qtools.files import PathLike
from qtools.formats import ModelSource, read_model
from qtools.graph import Model
from qtools.graph.edit import name_uniquely

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MEASURED, _ALIGNED = 64, 24  # samples for the layers' figures, and for their fit
_FEWEST_TRACED, _MOST_TRACED = 4, 32
_TRACING_BUDGET = 4  # runs of part of the model, for each sample of the data
_FREE_VALUES = 2e8  # tracing that computes no more values than this is too quick to ration


def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    data: DataSource,
    *,
    samples: int | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    columns: str | Sequence[str | int] | None = None,
    resize: str | None = None,
    bgr: bool = False,
    class_names: PathLike | Sequence[str] | None = None,
    metric: Metric | None = None,
    jobs: int | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Report:
    """Run both models on the data, and find where and why the quantized one loses accuracy.

    Models are paths or bytes. `metric(float_outputs, quantized_outputs)` gets one sample's outputs as two dicts of
    arrays and returns a number; the report gives its mean.
    """
    Options(samples=samples, jobs=jobs)  # checks them
    original, quantized = read_model(float_model), read_model(quantized_model)
    if any(tensor.is_quantized and not tensor.is_constant for tensor in original.tensors()):
        raise InputError("The first model is quantized. Give the float model first, then the quantized one.")
    if (original.format == "onnx") != (quantized.format == "onnx"):
        raise InputError(
            f"The float model is {original.format} and the quantized one {quantized.format}. "
            "Give the float model that this quantized model was made from."
        )
    dialect_of(original.format).to_float(original)
    split_pools_like(original, quantized, target_for(original.format).table)
    pairing = _pair_and_name(original, quantized)
    loaded = load_samples(
        data,
        original,
        limit=samples,
        mean=mean,
        std=std,
        columns=columns,
        resize=resize,
        bgr=bgr,
        class_names=class_names,
        evaluating=True,
    )
    workers = Workers(jobs or available_cores(), executor, progress)
    study = _study(original, quantized, pairing, loaded, {})
    report = _report(study, range(len(loaded)), workers, metric, loaded.warnings)
    return replace(report, _sources=(float_model, quantized_model, data, class_names))


def compare_models(
    original: Model,
    quantized: Model,
    samples: Samples,
    indices: Shard,
    workers: Workers,
    *,
    feedback: Mapping[str, str] | None = None,
    sources: Sequence[object] = (),
) -> Report:
    """For the pipeline. `original` is plain float and uniquely named; `feedback` uses its tensors' names.

    `sources` are the float model, the quantized model and any other paths: the report names the first two, and
    writes over none.
    """
    study = _study_of_copies(original, quantized, samples, feedback or {})
    return replace(_report(study, indices, workers, None, []), _sources=sources)


def first_finding(
    original: Model, quantized: Model, samples: Samples, indices: Shard, workers: Workers, feedback: Mapping[str, str]
) -> Finding | None:
    """As `compare_models`, for a model's own result and in little time: a large model's layers are ranked by how
    much the error grows across them, not by experiment."""
    study = _study_of_copies(original, quantized, samples, feedback)
    if _tracing_values(study) * _FEWEST_TRACED <= _FREE_VALUES / 4:
        return next(iter(_report(study, _spread(study, indices, 8), workers, None, []).findings), None)
    layers = measure_layers(study, _spread(study, indices, 1), workers, {})
    if not layers:
        return None
    return untraced_finding(estimate_culprit(layers), Context(study, layers))


def _study_of_copies(original: Model, quantized: Model, samples: Samples, feedback: Mapping[str, str]) -> Study:
    original, quantized = original.copy(), quantized.copy()
    split_pools_like(original, quantized, target_for(original.format).table)
    return _study(original, quantized, _pair_and_name(original, quantized), samples, feedback)


def _pair_and_name(original: Model, quantized: Model) -> Pairing:
    pairing = pair_up(original, quantized, target_for(original.format).table)  # first: names made up here prove nothing
    name_uniquely(original)
    name_uniquely(quantized)
    return pairing


def _study(original: Model, quantized: Model, pairing: Pairing, samples: Samples, feedback: Mapping[str, str]) -> Study:
    inputs, outputs = ({a.name: b.name for a, b in ends.items()} for ends in (pairing.inputs, pairing.outputs))
    ours = Side(
        Runnable(original, feedback=feedback),
        {index: index for index in pairing.graphs},
        {name: name for name in inputs},
        {name: name for name in outputs},
    )
    their_feedback = {outputs[output]: inputs[input] for output, input in feedback.items()}
    theirs = Side(Runnable(quantized, feedback=their_feedback), pairing.graphs, inputs, outputs)
    return Study(ours, theirs, pairing, target_for(original.format).table, samples)


def _report(study: Study, indices: Shard, workers: Workers, metric: Metric | None, warnings: list[str]) -> Report:
    try:
        scores = score_outputs(study, indices, workers, metric)
    except RuntimeFailure as failure:
        Reference.record(study.original.runnable, study.samples, _spread(study, indices, 4), workers)
        raise InputError(f"The quantized model does not run: {failure}. `qtools check` may tell why.") from None
    measured, warnings = _spread(study, indices, _MEASURED), [*warnings, *_label_warnings(study.samples, scores)]
    traced = _to_trace(study, indices, scores)
    layers: list[Layer] = []
    try:
        weights = {pair: found for pair in study.pairs if (found := compare_weights(pair, study.table))}
        refitted = sum(found.refitted for found in weights.values()) > 1  # equalizing changes two layers at least
        culprits = align(study, sorted({*_spread(study, measured, _ALIGNED), *traced}), workers, refitted)
        weights = {pair: (pair.is_centred and compare_weights(pair, study.table)) or w for pair, w in weights.items()}
        if refitted:
            weights = {pair: replace(found, sqnr_db=found.rescaled_sqnr_db) for pair, found in weights.items()}
        layers = measure_layers(study, measured, workers, weights)
        apportion(study, layers, traced, workers, scores.signals)
        pass_back(study, layers, culprits)
    except RuntimeFailure as failure:
        warnings.append(f"The error could not be traced through the layers: {failure}.")
    counts = {"samples": len(indices), "layer_samples": len(measured), "traced_samples": len(traced)}
    return Report._of(
        scores, layers, diagnose(study, scores, layers), counts | {"notes": study.samples.notes}, warnings
    )


def _label_warnings(samples: Samples, scores: Scores) -> list[str]:
    if scores.accuracy is None and samples.labels is not None:
        return ["No accuracy is given: the data has labels, but no output has a score for each of their classes."]
    if samples.label_remark is None:
        return []
    return [("No accuracy is given. " if scores.accuracy is None else "") + samples.label_remark]


def _spread(study: Study, indices: Shard, count: int) -> list[int]:
    """Evenly spaced within each signature."""
    graphs = np.array([study.samples.graph_of(index) for index in indices])
    groups = (np.asarray(indices)[graphs == graph] for graph in study.pairing.graphs)
    return sorted({int(i) for g in groups if g.size for i in g[np.linspace(0, g.size - 1, count, dtype=int)]})


def _tracing_values(study: Study) -> int:
    """For one sample. A call costs as much as 2000 values."""
    return len(study.pairs) * sum(pair.original.size + 2000 for pair in study.pairs) + 1


def _to_trace(study: Study, indices: Shard, scores: Scores) -> list[int]:
    """Half are the worst samples, since a classifier's error lies in a few."""
    layers = max(len(study.pairs), 1)
    affordable = max(_TRACING_BUDGET * len(indices) // layers, int(_FREE_VALUES / _tracing_values(study)))
    half = min(max(affordable, _FEWEST_TRACED), _MOST_TRACED) // 2
    return sorted({*_spread(study, indices, half), *(row["index"] for row in scores.worst_samples[:half])})
