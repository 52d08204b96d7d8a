"""Constants that are stored small (float16, sparse) or rearranged at run time become plain ones."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from calibrate.rules.tflite import RESHAPES
from qtools import dtypes
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.formats import release_mapped_pages
from qtools.graph import Model, Op
from qtools.graph.sparsity import densify
from qtools.text import counted

_NUMBERS = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "bool")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "NEG": np.negative,
    "SQRT": np.sqrt,
    "RSQRT": lambda values: 1 / np.sqrt(values),
}
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP")
_WEIGHTED_TOO = ("CONV_3D", "PRELU", "SVDF", "LSTM", "RNN")  # as the end of a name


def expand_sparse(model: Model) -> list[str]:
    sparse = [tensor for tensor in model.tensors() if tensor.sparsity is not None and tensor.is_constant]
    for op in model.ops() if sparse else []:
        if op.kind == "FULLY_CONNECTED" and op.input(1).sparsity is not None:
            op.version = 1
    for tensor in sparse:
        tensor.data, tensor.sparsity = dtypes.encode(densify(tensor), tensor.dtype), None
    return [f"Expanded {counted(len(sparse), 'sparse constant')}."] if sparse else []


def fold_constants(model: Model) -> Counter[str]:
    """Returns how many operators of each kind were folded."""
    folded: Counter[str] = Counter()
    for graph in model.graphs:
        kept, outputs = [], set(graph.outputs)
        for op in graph.ops:
            stays = op.kind not in ("DEQUANTIZE", "DENSIFY") and outputs.intersection(op.outputs)
            values = None if stays else _evaluate(op)
            if values is None:
                kept.append(op)
            else:
                result = op.outputs[0]
                result.data, result.shape_signature = dtypes.encode(values, result.dtype), None
                folded[op.kind] += 1
        graph.ops = kept
    return folded


def describe_folding(folded: Counter[str]) -> list[str]:
    halves = folded["DEQUANTIZE"]
    others = folded.total() - halves - folded["DENSIFY"]
    notes = [f"Expanded {counted(halves, 'float16 constant')}."] if halves else []
    return notes + ([f"Folded {counted(others, 'operator')} on constants."] if others else [])


def _evaluate(op: Op) -> Array | None:
    if len(op.outputs) != 1 or not op.operands or not all(tensor.is_constant for tensor in op.operands):
        return None
    result = op.outputs[0]
    if op.activation or result.dtype == "bfloat16" or any(t.dtype not in _NUMBERS for t in [*op.operands, result]):
        return None
    first, *others = (tensor.values for tensor in op.operands)
    try:
        with np.errstate(all="ignore"):
            if op.kind in ("DEQUANTIZE", "DENSIFY", "CAST", *RESHAPES):
                values = first.astype(result.dtype, copy=False).reshape(result.shape)
            elif op.kind == "TRANSPOSE":
                values = first.transpose(others[0])
            elif op.kind == "CONCATENATION":
                values = np.concatenate([first, *others], op.options.get("axis", 0))
            elif op.kind in _ARITHMETIC and result.dtype == "float32":
                values = np.asarray(_ARITHMETIC[op.kind](first, *others))
            else:
                return None
    except (ValueError, IndexError, TypeError):  # the runtime will say what is wrong with the operator
        return None
    grows = values.size > sum(tensor.size for tensor in op.operands)
    return values if values.shape == result.shape and values.size and not grows else None


def check_weights(model: Model) -> None:
    """Infinity is allowed where it may be a mask, and NaN where it may be a fill that is never chosen."""
    for op in model.ops():
        weighted = op.kind in _WEIGHTED or op.kind.endswith(_WEIGHTED_TOO)
        for tensor in op.operands if weighted or op.kind in ("ADD", "SUB", "MUL", "DIV", "GATHER") else []:
            if not (tensor.is_constant and tensor.dtype == "float32" and tensor.size):
                continue
            ends = np.array([tensor.values.min(), tensor.values.max()])
            if tensor.size > 1 << 20:
                release_mapped_pages()
            if np.isnan(ends).any() or (weighted and np.isinf(ends).any()):
                raise InputError(
                    f"The constant {tensor.name!r} of {op.kind} holds {'NaN' if np.isnan(ends).any() else 'infinity'}. "
                    "Training diverged or a conversion overflowed: export the model again from sound weights."
                )
