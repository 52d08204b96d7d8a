"""ONNX in, standard QDQ out."""

from dataclasses import replace

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.dialects.onnx.branches import open_branches
from calibrate.dialects.onnx.dequantize import dequantize
from calibrate.dialects.onnx.folding import fold_constants, learn_shapes, learn_types
from calibrate.dialects.onnx.fusing import fuse_layers, respell_copies, unwrap_softmaxes
from calibrate.dialects.onnx.halves import widen_ends, widen_halves
from calibrate.dialects.onnx.islands import keep_islands_float, leave_sums_unrounded
from calibrate.dialects.onnx.upgrade import become, reread, upgrade
from calibrate.dialects.onnx.weights import sign_weights, tie_tables
from calibrate.dialects.unsigned import to_unsigned
from calibrate.options import Options
from calibrate.plan.forms import check_block
from calibrate.prepare.split_outputs import split_outputs
from calibrate.rules.onnx import TABLE
from calibrate.rules.rule import FLOAT, PACKED
from calibrate.runtime.onnx import PLANNED_IN_INT8
from qtools.errors import InputError
from qtools.graph import Model
from qtools.graph.edit import drop_dead_ops, name_uniquely


def calibrate_branches(model: Model, context: Context) -> Remarks:
    if remarks := open_branches(model, context):
        to_float(model)
        learn_shapes(model, context)
    return remarks


REPAIRS = (calibrate_branches,)
FOR_FLOAT_ACTIVATIONS = (calibrate_branches, tie_tables)
LOWERINGS = ()  # ONNX Runtime has norms and masks of its own, which stay float


def check_options(options: Options) -> None:
    is_narrow = options.weights in ("int4", "int2")
    if is_narrow and not options.has_float_activations:
        raise InputError(
            f"ONNX Runtime has no kernels for --weights {options.weights} between 8-bit activations. "
            "Add --activations dynamic."
        )
    check_block(TABLE, options.block)
    refusals = {
        f"--activations {options.activations}": options.activations == "int16" and "has no int16 kernels",
        "--per-tensor": options.per_tensor and is_narrow and "runs weights below 8 bits only in blocks",
        f"--target {options.target}": options.target != "litert" and "is the only target for ONNX",
        "--strip-names": options.strip_names and "connects operators by their tensors' names",
        "--record-only": options.record_only and "reads no recorded ranges (use --save-statistics)",
    }
    for flag, reason in refusals.items():
        if reason:
            raise InputError(f"{flag} does not apply to an ONNX model: ONNX Runtime {reason}. Leave the flag out.")


def to_float(model: Model, *, for_integers: bool = True) -> list[str]:
    notes = dequantize(model) + upgrade(model) + widen_halves(model)
    if fold_constants(model):
        reread(model)  # inference gets further from the folded shapes and pads
        fold_constants(model)
    learn_types(model)
    _check_layers(model)
    graph = model.graphs[0]
    notes += fuse_layers(graph)
    if not for_integers:
        unwrap_softmaxes(graph)
    drop_dead_ops(graph)
    keep_islands_float(graph, TABLE)
    name_uniquely(model)
    model.extra = model.extra | {PLANNED_IN_INT8: True}
    return notes


def reshape_interface(model: Model, context: Context) -> Remarks:
    if context.io != FLOAT:
        widen_ends(model)
    if context.options.input_shapes:  # the inputs have their sizes already
        reread(model)
        to_float(model)
    learn_shapes(model, context)
    if not context.options.split_outputs:
        return []
    remarks = split_outputs(model, context)
    respell_copies(model.graphs[0])
    return remarks


def export(quantized: Model, options: Options) -> Model:
    model = to_unsigned(quantized)  # the fast kernels take uint8 activations
    sign_weights(model.graphs[0], options.weight_storage)
    respell_copies(model.graphs[0])
    leave_sums_unrounded(model.graphs[0])
    _finish_nested(model)
    return replace(model, extra=model.extra | {PLANNED_IN_INT8: False})


def _finish_nested(model: Model) -> None:
    if any(op.kind == "If" or op.extra.get("doc") == PACKED for op in model.ops()):
        from calibrate.dialects.onnx.packing import pack_weights
        from qtools.formats.onnx.nesting import move_back
        from qtools.formats.onnx.writer import to_proto

        proto = to_proto(model)
        pack_weights(proto)
        move_back(proto.graph)
        become(model, proto)


def _check_layers(model: Model) -> None:
    layers = [op for op in model.ops() if op.kind in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    if any(len(op.inputs) < 2 or not all(op.inputs[:2]) or not op.outputs for op in layers):
        raise InputError("A layer of the model lacks its input or its weights. Export the model again.")
    types = {op.outputs[0].dtype for op in layers}
    if FLOAT not in types and (others := types & {"float16", "bfloat16", "float64"}):
        raise InputError(f"The model computes in {min(others)}. Export it in float32.")
    for tensor in (tensor for op in layers for tensor in op.operands if tensor.is_constant and tensor.dtype == FLOAT):
        if not np.isfinite(tensor.values).all():
            raise InputError(
                f"The weights {tensor.name!r} hold NaN or infinity. Export the model again from sound weights."
            )
