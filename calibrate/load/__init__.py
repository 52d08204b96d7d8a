"""Read and check all that a run is given, before any long work starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calibrate import prepare
from calibrate.context import Caution, Context, Remarks
from calibrate.data import READING_KEYWORDS, DataSource, Samples, load_samples
from calibrate.dialects import dialect_of
from calibrate.language.passages import calibration_runs, hold_out, record
from calibrate.load.holdout import split_samples
from calibrate.load.language import read_text
from calibrate.options import Options
from calibrate.prepare.composites import COMPOSITE
from calibrate.recipe import Recipe, read_recipe
from calibrate.rules.rule import FLOAT
from calibrate.runtime.reference import Reference
from calibrate.runtime.workers import Workers, available_cores
from calibrate.targets import target_for
from qtools.errors import InputError
from qtools.files import check_writable, make_folder
from qtools.formats import ModelSource, data_files, read_model
from qtools.graph import Model
from qtools.graph.edit import name_uniquely, share_equal_constants
from qtools.graph.validation import validate

if TYPE_CHECKING:
    from calibrate.load.saved import Saved

_MEASURED_WHEN_FAST = 12
_NEEDS_SAMPLES = "Calibration needs samples. Give DATA or saved --statistics, or use --activations dynamic."


@dataclass(frozen=True)
class Loaded:
    context: Context
    original: Model  # plain float, with the inputs and outputs that the result will have
    remarks: Remarks
    reference: Reference  # on held-out samples if there are any
    is_held_out: bool
    evaluation: Reference | None
    saved: Saved | None
    data_files: Sequence[Path] = ()  # of the model
    data: DataSource | None = None  # as it was given
    rerun: Callable[[DataSource | None, Options], Any] | None = None  # the whole pipeline, on the same model

    @property
    def judged_on(self) -> Reference:
        return self.evaluation or self.reference

    def with_activations(self, activations: str) -> Loaded:
        """The same run for another --activations. Raises `InputError` if the options or the format rule it out."""
        before, dialect = self.context.options, dialect_of(self.context.format)
        options = replace(before, activations=activations)
        dialect.check_options(options)
        self.context.recipe.check(activations, options.weights)
        if not (options.has_float_activations or len(self.context.samples) or self.saved):
            raise InputError(_NEEDS_SAMPLES)
        original, remarks, io = self.original, self.remarks, self.context.io
        if not options.has_float_activations and any(op.kind == COMPOSITE for op in original.ops()):
            original = original.copy()
            remarks = [*remarks, *dialect.to_float(original)]
        io = FLOAT if options.has_float_activations else options.io_type if io == before.io_type else io
        return replace(self, context=replace(self.context, options=options, io=io), original=original, remarks=remarks)

    @property
    def size(self) -> int:
        source = self.context.source
        if isinstance(source, str | os.PathLike):
            return sum(path.stat().st_size for path in (Path(source), *self.data_files))
        return len(source)


def load(source: ModelSource, data: DataSource | None, options: Options) -> Loaded:
    recipe = read_recipe(options.recipe) if options.recipe else Recipe()
    if recipe.activations and options.activations in ("int8", "auto"):
        options = replace(options, activations=recipe.activations)
    recipe.check(options.activations, options.weights)
    for_integers = not options.has_float_activations and options.activations != "auto"
    if data is None and options.statistics is None and (recipe.needs_ranges or for_integers):
        raise InputError(_NEEDS_SAMPLES)
    if data is None and options.eval_data is None and (options.has_goal or options.max_size):
        raise InputError("A goal is judged on samples. Give DATA or --eval.")
    paths: list[object] = [source, data, options.eval_data, options.recipe, options.statistics, options.tokenizer]
    paths += [options.class_names, *(model_data := data_files(source))]
    paths = [path for path in paths if isinstance(path, str | os.PathLike)]
    if options.save_statistics:
        check_writable(options.save_statistics, paths)
    if options.checkpoint:
        make_folder(options.checkpoint)
    original = read_model(source)
    validate(original)
    format, dialect = original.format, dialect_of(original.format)
    dialect.check_options(options)
    if options.onnx_weights and format != "onnx":
        raise InputError("--onnx-weights is for ONNX models. Leave the flag out.")
    io = (
        FLOAT if options.has_float_activations else options.io or prepare.integer_interface(original) or options.io_type
    )
    if io == "int16" and options.activations != "int16":
        options = replace(options, activations="int16")  # a recalibrated model keeps its interface
    remarks = dialect.to_float(original, for_integers=for_integers)
    name_uniquely(original)
    share_equal_constants(original)
    saved = None
    if options.statistics:
        from calibrate.load.saved import read_statistics

        saved = read_statistics(options.statistics, source)
        remarks = list(saved.notes)
        if saved.model and saved.has_new_interface:
            original = saved.model.copy()
    prepare.fix_input_shapes(original, options.input_shapes)
    feedback = _feedback_tensors(original, options)

    def read(given: DataSource, limit: int | None = None, *, evaluating: bool = False) -> Samples:
        how = {name: getattr(options, name) for name in READING_KEYWORDS}
        return load_samples(given, original, limit=limit, optional=feedback.values(), evaluating=evaluating, **how)

    text = read_text(original, data, options.tokenizer, options.samples)
    eval_text = read_text(original, options.eval_data, options.tokenizer)
    samples = Samples([], None, []) if data is None or text else read(data, options.samples)
    evaluation = None if options.eval_data is None or eval_text else read(options.eval_data, evaluating=True)
    if options.max_drop is not None and not (evaluation and evaluation.labels is not None):
        raise InputError(
            f"--max-drop cannot use the --eval data's labels. {evaluation.label_remark}"
            if evaluation and evaluation.label_remark
            else "--max-drop needs labels, and the --eval data has none. Add an array named 'labels' with each "
            "sample's class index, or use --min-sqnr."
        )
    workers = Workers(options.jobs or available_cores(), options.executor, options.progress).for_model(original)
    remarks += map(Caution, [*samples.warnings, *(evaluation.warnings if evaluation else [])])
    remarks += dict.fromkeys([*samples.notes, *(evaluation.notes if evaluation else [])])
    if evaluation and evaluation.label_remark and options.max_drop is not None:
        remarks.append(Caution(evaluation.label_remark))
    target = replace(target_for(original.format, options.target), npu=options.npu, max_arena=options.max_arena)
    context = Context(
        options, target, samples, workers, range(len(samples)), (), feedback, recipe, io, format, source, paths
    )
    held_out: list[int] = []
    if len(samples) and (options.steps or options.has_goal or options.max_size or options.recipe):
        fitted, held_out, left_out = split_samples(context, context.runnable(original).is_stream)
        context, remarks = replace(context, fitted=fitted, held_out=held_out), remarks + left_out
    remarks += dialect.reshape_interface(original, context)
    if text:
        fitted_passages, judged = hold_out(text.model, text.passages)
        reference = record(text.model, judged, context.runnable(original), workers)
        samples = calibration_runs(text.model, fitted_passages, reference.runnable, workers)
        context = replace(context, samples=samples, fitted=range(len(samples)))
    else:
        reference = _reference(context, original, held_out)
    context = replace(context, reference=reference if len(samples) else None)
    whole = replace(reference.runnable, left_out=frozenset())
    on_evaluation = evaluation and Reference.record(whole, evaluation, range(len(evaluation)), workers)
    if eval_text:
        on_evaluation = record(eval_text.model, eval_text.passages, whole, workers)
    is_held_out = bool(held_out) and not (saved and np.isin(held_out, saved.statistics.samples).any())
    if text:
        is_held_out = len(fitted_passages) < len(text.passages) and not saved
    return Loaded(context, original, remarks, reference, is_held_out, on_evaluation or None, saved, model_data)


def _reference(context: Context, model: Model, held_out: list[int]) -> Reference:
    runnable = context.runnable(model)
    if not len(context.samples):  # the result is still run once, against nothing
        zeros = _zeros(model)
        return Reference(runnable, zeros, range(len(zeros)), context.workers, [{}] * len(zeros))
    return Reference.record(
        runnable, context.samples, held_out or context.spread(context.fitted, _MEASURED_WHEN_FAST), context.workers
    )


def _zeros(model: Model) -> Samples:
    feeds = [
        (entry.key, {key: np.zeros(tensor.shape, tensor.dtype) for key, tensor in entry.inputs.items()})
        for entry in model.entry_points()
    ]
    return load_samples(feeds if model.signatures else [feed for _, feed in feeds], model)


def _feedback_tensors(model: Model, options: Options) -> dict[str, str]:
    found = {}
    entries = model.entry_points()
    for output, input in options.feedback.items():
        pair = []
        for name, side in ((output, "outputs"), (input, "inputs")):
            named = {
                alias: tensor
                for entry in entries
                for key, tensor in getattr(entry, side).items()
                for alias in (tensor.name, f"{entry.key}/{key}", key)
            }
            if name not in named:
                known = ", ".join(key for entry in entries for key in getattr(entry, side))
                raise InputError(f"--feedback names {name!r}, but the model's {side} are: {known}.")
            pair.append(named[name])
        if (pair[0].shape, pair[0].dtype) != (pair[1].shape, pair[1].dtype) and not pair[1].is_dynamic:
            raise InputError(
                f"--feedback {output}={input} joins {pair[0].dtype}{list(pair[0].shape)} to "
                f"{pair[1].dtype}{list(pair[1].shape)}. Name the output that holds this input's next value."
            )
        found[pair[0].name] = pair[1].name
    return found
