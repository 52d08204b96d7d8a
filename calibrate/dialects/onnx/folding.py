"""What only ONNX Runtime can tell about a model: the values of its constant expressions, and some types and shapes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from calibrate.context import Context
from calibrate.data import Samples
from calibrate.runtime import RuntimeFailure, open_session
from calibrate.runtime.isolation import Child
from calibrate.runtime.onnx import OnnxSession
from calibrate.runtime.runnable import Runnable
from qtools import dtypes
from qtools.dtypes import Array
from qtools.formats import write_model
from qtools.formats.onnx.shapes import UNKNOWN, Dims, is_static, rank_of, set_dims
from qtools.graph import Model, Op
from qtools.graph.edit import cut, drop_dead_ops

_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "CUSTOM")
_LARGEST_GROWTH = 1 << 16  # in values: a folded Expand or ConstantOfShape is stored whole
_RUNTIME_TYPES = {"float": "float32", "double": "float64"}


def fold_constants(model: Model) -> bool:
    """In place. Returns whether there were any."""
    graph = model.graphs[0]
    static = [op for op in graph.ops if op.kind == "Shape" and is_static(op.input(0)) and not _is_output(op, model)]
    for op in static:
        sizes = op.input(0).shape[op.options.get("start") : op.options.get("end")]
        _make_constant(op, 0, np.array(sizes, np.int64))
    known = {tensor for tensor in graph.tensors() if tensor.is_constant}
    folded = []
    for op in graph.ops:
        if op not in static and known.issuperset(op.operands) and _may_fold(op) and not _is_output(op, model):
            folded.append(op)
            known.update(op.outputs)
    gone = {*static, *folded}
    read = {tensor for op in graph.ops if op not in gone for tensor in op.operands}
    wanted = [(op, index) for op in folded for index, tensor in enumerate(op.outputs) if tensor in read]
    if wanted:
        try:
            with Child(partial(_evaluate, cut(model, folded, (op.outputs[i] for op, i in wanted)))) as child:
                for (op, index), values in zip(wanted, child.receive(), strict=True):
                    _make_constant(op, index, values)
        except RuntimeFailure:  # running the whole model will name the fault
            gone = set(static)
    graph.ops = [op for op in graph.ops if op not in gone]
    drop_dead_ops(graph)
    return bool(gone)


def learn_types(model: Model) -> None:
    """The onnx package infers nothing after an operator of another domain, but the runtime does."""
    graph = model.graphs[0]
    if not (unknown := [tensor for op in graph.ops for tensor in op.outputs if tensor.dtype == UNKNOWN]):
        return
    try:
        with Child(partial(_describe_outputs, cut(model, graph.ops, unknown))) as child:
            described: list[tuple[str, Dims]] = child.receive()
    except RuntimeFailure:
        return
    for tensor, (kind, dims) in zip(unknown, described, strict=True):
        if kind.startswith("tensor("):
            name = kind.removeprefix("tensor(").removesuffix(")")
            tensor.dtype = _RUNTIME_TYPES.get(name, name)
            set_dims(tensor, dims or None)


def learn_shapes(model: Model, context: Context) -> None:
    """Give dynamic tensors the `shape` that they have on a sample. What may vary stays -1 in their signature."""
    graph = model.graphs[0]
    dynamic = [tensor for tensor in graph.tensors() if not is_static(tensor) and tensor.dtype in dtypes.BITS]
    if not dynamic or not len(context.samples):
        return
    probe = cut(model, graph.ops, dynamic)
    probe.graphs[0].inputs = graph.inputs
    with Child(partial(_measure, Runnable(probe), context.samples)) as child:
        for tensor, shape in zip(dynamic, child.receive(), strict=True):
            if rank_of(tensor) != len(shape):
                set_dims(tensor, [None] * len(shape))
            tensor.shape = shape


def _may_fold(op: Op) -> bool:
    grows = sum(t.size for t in op.outputs) > sum(t.size for t in op.operands) + _LARGEST_GROWTH
    is_numeric = all(tensor.dtype in np.sctypeDict and tensor.dtype in dtypes.BITS for tensor in op.outputs)
    return is_numeric and not (grows or op.kind.startswith(_NEVER_FOLDED) or op.kind in ("If", "Loop", "Scan"))


def _is_output(op: Op, model: Model) -> bool:
    return any(tensor in model.graphs[0].outputs for tensor in op.outputs)


def _make_constant(op: Op, index: int, values: Array) -> None:
    tensor = op.outputs[index]
    tensor.data = dtypes.encode(values, tensor.dtype)
    set_dims(tensor, values.shape)


def _evaluate(piece: Model) -> Iterator[list[Array]]:
    yield open_session(piece).run({})


def _describe_outputs(piece: Model) -> Iterator[list[tuple[str, Dims]]]:
    yield [(value.type, value.shape) for value in OnnxSession(piece, write_model(piece)).session.get_outputs()]


def _measure(runnable: Runnable, samples: Samples) -> Iterator[list[Array]]:
    yield runnable.open().visit(next(iter(samples.read([0]))), lambda _, values: values.shape)
