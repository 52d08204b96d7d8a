"""`compare`: read two models and the data, and make a report whose fixes the pipeline tries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from calibrate.data import DataSource, load_samples
from calibrate.dialects import dialect_of
from calibrate.language.passages import Episodes, record
from calibrate.language.tokens import own_tokenizer
from calibrate.load.language import read_text
from calibrate.options import Options
from calibrate.pipeline import run
from calibrate.report import Report
from calibrate.report.advice.remedies import options_like
from calibrate.report.advice.trials import Origin
from calibrate.report.comparison import make_report
from calibrate.report.outputs import Metric
from calibrate.report.study import Study
from calibrate.runtime.workers import Workers, available_cores
from qtools.errors import InputError
from qtools.files import PathLike
from qtools.formats import ModelSource, model_size, read_model
from qtools.graph import Model
from qtools.graph.validation import validate

if TYPE_CHECKING:
    from concurrent.futures import Executor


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
    tokenizer: PathLike | None = None,
    metric: Metric | None = None,
    try_fixes: bool = True,
    jobs: int | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Report:
    """Run both models on the data, and find where and why the quantized one loses accuracy.

    Models are paths or bytes. `metric(float_outputs, quantized_outputs)` gets one sample's outputs as two dicts of
    arrays and returns a number; the report gives its mean. With `try_fixes`, the float model is calibrated with each
    finding's fix before that is advised.
    """
    Options(samples=samples, jobs=jobs)  # checks them
    original, quantized = read_model(float_model), read_model(quantized_model)
    _check_order(original, quantized)
    validate(original, "The float model")
    validate(quantized, "The quantized model")
    has_integers = any(tensor.is_quantized and not tensor.is_constant for tensor in quantized.tensors())
    dialect_of(original.format).to_float(original, for_integers=has_integers)
    study = Study.of(original, quantized)
    workers = Workers(jobs or available_cores(), executor, progress).for_model(original)
    if text := read_text(original, data, tokenizer or own_tokenizer(float_model, data), samples):
        first = record(text.model, text.passages[:1], study.original.runnable, workers)
        assert isinstance(first.samples, Episodes)
        episodes = Episodes(text.model, text.passages[:, : first.samples.passages.shape[1]])
        following = list(episodes.passages[:, episodes.start + 1 :]) if first.next_tokens else []
        study = replace(study, samples=episodes, next_tokens=following)
    else:
        how = {"mean": mean, "std": std, "columns": columns, "resize": resize, "bgr": bgr, "class_names": class_names}
        study = replace(study, samples=load_samples(data, original, limit=samples, evaluating=True, **how))  # type: ignore[arg-type]
    rerun = partial(run, float_model) if try_fixes else None
    origin = Origin(rerun, options_like(quantized, study.table), model_size(quantized_model))
    report = make_report(study, range(len(study.samples)), workers, origin, metric, study.samples.warnings)
    return replace(report, _sources=(float_model, quantized_model, data, class_names, tokenizer))


def _check_order(original: Model, quantized: Model) -> None:
    narrow = [[tensor for tensor in model.tensors() if tensor.is_quantized] for model in (original, quantized)]
    if any(not tensor.is_constant for tensor in narrow[0]) or (narrow[0] and not narrow[1]):
        raise InputError("The first model is quantized. Give the float model first, then the quantized one.")
    if (original.format == "onnx") != (quantized.format == "onnx"):
        raise InputError(
            f"The float model is {original.format} and the quantized one {quantized.format}. "
            "Give the float model that this quantized model was made from."
        )
