"""Quantize a float model with the parameters of its quantized form, and no data."""

from collections import Counter

import numpy as np

from calibrate.check.site import scales
from calibrate.dialects import dialect_of
from calibrate.params.file import Entry, Parameters
from calibrate.params.recode import clipped_count, recode
from calibrate.plan import OpConfig, Override, Scheme, make_plan
from calibrate.plan.records import op_name
from calibrate.rewrite import rewrite
from calibrate.rules.rule import FLOAT, INT8, INT16, Table
from calibrate.rules.tflite import recurrent
from calibrate.targets.releases import with_runtime_version
from calibrate.targets.vendors import avoid_vendor_faults
from qtools.dtypes import Array, Range
from qtools.errors import InputError
from qtools.graph import Model, Op, Tensor
from qtools.graph.edit import drop_dead_ops, name_uniquely
from qtools.graph.encoding import encoded_range

_INTO_QUANTIZED = "import into the quantized model that it was exported from"
_TOLERANCE, _NEXT_TO_NOTHING = 1.01, 1e-3
_FORMS = ("", f"/{INT8}", f"/{INT16}", "/inner")  # what `rewrite` or a target adds to a tensor's name


def quantize_original(model: Model, parameters: Parameters, table: Table) -> tuple[Model, list[str]]:
    """The calibrator lays out the model as it did before; then every encoding is set from the file."""
    dialect_of(model.format).to_float(model)
    name_uniquely(model)
    for graph in model.graphs:
        drop_dead_ops(graph)
    entries = {entry.name: entry for entry in parameters.entries}
    ranges = {t.name: _range(forms[0]) for t in model.tensors() if not t.is_constant and (forms := _forms(t, entries))}
    for op in model.ops():
        if (rule := table.get(op)) and rule.recurrent:  # any will do: the file has the encodings that follow from them
            ranges |= {recurrent.part_name(op, part): (-1.0, 1.0) for part in recurrent.PARTS}
    rewritten = rewrite(make_plan(model, table, ranges, _scheme(model, entries, table)))
    if _strays(rewritten.model, entries):  # it may have been made for TFLite Micro
        avoid_vendor_faults(rewritten.model)
    tensors = {t.name: t for t in rewritten.model.tensors() if t.is_quantized}
    if strays := _strays(rewritten.model, entries):
        raise InputError(
            f"{parameters.source} does not fit this float model: they differ at the tensor {strays[0]!r}. It is for "
            "another model or --target, or for a graph that was rewritten as it was quantized. Check the two, or "
            f"{_INTO_QUANTIZED}."
        )
    constants = [
        (op, source, stored)
        for op, twin in rewritten.twins.items()
        for source, stored in zip(op.inputs, twin.inputs, strict=False)
        if source and stored and source.dtype == FLOAT and source.is_constant and stored.is_quantized
        if stored.is_constant and source.shape == stored.shape and not _is_guarded(op, source, table)
    ]
    exact = {stored: source.values for _, source, stored in constants}
    natural = {stored: scales(stored) for stored in exact}
    warnings = recode(rewritten.model, table, {tensors[name]: e.quantization for name, e in entries.items()}, exact)
    for op, source, stored in constants:
        layer = table.layer(op)
        if layer and source is op.input(layer.weights) and not _fits(stored, source, natural[stored]):
            raise InputError(
                f"The scales in {parameters.source} do not fit the float weights {source.name!r}. Either it is for "
                "another model, or those weights were equalized or refitted, as they are at the default effort. "
                f"Export from a model made with --effort fast, or {_INTO_QUANTIZED}."
            )
    return with_runtime_version(rewritten.model), warnings


def _strays(model: Model, entries: dict[str, Entry]) -> list[str]:
    """The tensors on which the file and the model differ."""
    tensors = {t.name: t for t in model.tensors() if t.is_quantized}
    unlike = [name for name, entry in entries.items() if name not in tensors or not entry.describes(tensors[name])]
    return unlike or [name for name in tensors if name not in entries]


def _fits(stored: Tensor, source: Tensor, natural: Array) -> bool:
    """Scales that were made for these weights clip none of them, and are no coarser than they need be."""
    given = scales(stored)
    needed = natural if len(given) == len(natural) else natural.max()
    # A channel of next to nothing takes its scale from its bias and input, which may have been edited.
    is_slack = (given > _TOLERANCE * needed) & (needed > natural.max() * _NEXT_TO_NOTHING)
    return not is_slack.any() and not clipped_count(stored, np.abs(source.values), slack=0.5)


def _is_guarded(op: Op, source: Tensor, table: Table) -> bool:
    """A constant divisor has been moved off zero, and must stay there."""
    rule = table.get(op)
    return rule is not None and op.optional_input(rule.nonzero_input) is source


def _forms(tensor: Tensor, entries: dict[str, Entry]) -> list[Entry]:
    """The tensor's integer forms, the one that its operator writes first."""
    forms = [entries[name] for form in _FORMS if (name := tensor.name + form) in entries]
    return sorted(forms, key=lambda entry: entry.made_by == "QUANTIZE")


def _range(entry: Entry) -> Range:
    low, high = encoded_range(entry.quantization, entry.dtype)
    return (max(low, -high) if entry.dtype == INT16 and not entry.quantization.zero_point.any() else low), high


def _scheme(model: Model, entries: dict[str, Entry], table: Table) -> Scheme:
    precisions = {op_name(op): _precision(op, entries) for op in model.ops()}
    counts = Counter(precisions.values())
    ends = [t for entry in model.entry_points() for t in [*entry.inputs.values(), *entry.outputs.values()]]
    default = OpConfig(
        INT16 if counts[INT16] > counts[INT8] else INT8,
        "int4" if any(entry.dtype == "int4" for entry in entries.values()) else INT8,
        any(len(entry.quantization.scale) > 1 for entry in entries.values()),
    )
    io = next((entries[t.name].dtype for t in ends if t.dtype == FLOAT and t.name in entries), FLOAT)
    overrides = {name: Override.to(own, "as in the file") for name, own in precisions.items()}
    layers = {op: entries.get(op.input(1).name) for op in model.ops() if table.layer(op)}
    per_channel = {op_name(op): len(entry.quantization.scale) > 1 for op, entry in layers.items() if entry}
    return Scheme(default, io, overrides, per_channel=per_channel)


def _precision(op: Op, entries: dict[str, Entry]) -> str:
    if results := [t for t in op.outputs if t.dtype == FLOAT]:
        forms = [entry for entry in _forms(results[0], entries) if entry.made_by == op.label]
    else:  # it compares, or stores a variable
        forms = [entry for t in op.operands if t.dtype == FLOAT for entry in _forms(t, entries)]
    if not forms:
        return FLOAT
    # Only the int8 SOFTMAX writes int16 with a zero point.
    return INT16 if forms[0].dtype == INT16 and not forms[0].quantization.zero_point.any() else INT8
