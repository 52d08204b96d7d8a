"""A copy of the model whose outputs reveal its intermediate tensors. As outputs they keep XNNPACK on."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from calibrate.rules.rule import FLOAT
from calibrate.runtime.runnable import Runnable
from qtools.graph import Graph, Model, Op, Signature, Tensor

# From this size, reducing a tensor inside the graph, while it is still in cache, beats reading it.
_REDUCE_INSIDE_FROM = 1 << 14
_CONTROL_FLOW = ("IF", "WHILE", "CALL_ONCE")
_FLOAT_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Probe:
    runnable: Runnable
    reveals: dict[int, list[str | None]]  # for each entry graph: the tensor that each of its outputs stands for


def activations(graph: Graph) -> list[Tensor]:
    return [t for t in [*graph.inputs, *(t for op in graph.ops for t in op.outputs)] if t.dtype == FLOAT]


def expose(runnable: Runnable, names: Collection[str]) -> Probe:
    """Reveal the named tensors of the entry graphs, whole."""
    model = runnable.model.copy()
    shown = {
        entry.graph: [(t, t.name) for t in model.graphs[entry.graph].tensors() if t.name in names]
        for entry in model.entry_points()
    }
    return _probe(runnable, model, shown)


def expose_extremes(runnable: Runnable, names: Collection[str] | None) -> Probe:
    """Reveal each float activation, or stand-ins with the same extremes along its last axis. Tensors inside IF and
    WHILE cannot be outputs, so their extremes are gathered in resource variables."""
    model = runnable.model.copy()
    shown: dict[int, list[tuple[Tensor, str]]] = {}
    entries = {entry.graph: _called_from(model, entry.graph) for entry in model.entry_points()}

    def wanted(graph: Graph) -> list[Tensor]:
        return [tensor for tensor in activations(graph) if names is None or tensor.name in names]

    inner = {index: wanted(model.graphs[index]) for called in entries.values() for index in called}
    for index, tensors in inner.items():
        for tensor in tensors:
            _accumulate(model.graphs[index], tensor)
    for index, called in entries.items():
        graph = model.graphs[index]
        shown[index] = _stand_ins(graph, wanted(graph), reduce=model.format != "onnx")
        for tensor in (tensor for other in called for tensor in inner[other]):
            shown[index] += [(total, tensor.name) for total in _reset_and_read(graph, tensor)]
    return _probe(runnable, model, shown)


def _probe(runnable: Runnable, model: Model, shown: dict[int, list[tuple[Tensor, str]]]) -> Probe:
    reveals: dict[int, list[str | None]] = {}
    signatures = []
    for index, pairs in shown.items():
        graph = model.graphs[index]
        # The real outputs stay, so that nothing is pruned and state can be fed back.
        outputs: dict[Tensor, str | None] = dict.fromkeys(graph.outputs) | dict(pairs)
        graph.outputs, reveals[index] = list(outputs), list(outputs.values())
        ends = ({str(n): tensor for n, tensor in enumerate(side)} for side in (graph.inputs, graph.outputs))
        signatures.append(Signature(f"graph{index}", index, *ends))
    model.signatures, model.metadata = signatures if any(shown) else [], []
    return Probe(replace(runnable, model=model, content=None), reveals)


def _called_from(model: Model, index: int) -> list[int]:
    found = [index]
    for graph in found:  # grows as graphs are found
        calls = (op for op in model.graphs[graph].ops if op.kind in _CONTROL_FLOW)
        found += sorted({other for op in calls for other in op.called_graphs.values()} - set(found))
    return found[1:]


def _stand_ins(graph: Graph, tensors: list[Tensor], reduce: bool) -> list[tuple[Tensor, str]]:
    def is_large(tensor: Tensor) -> bool:
        return len(tensor.shape) > 1 and tensor.size >= max(_REDUCE_INSIDE_FROM, 8 * tensor.shape[-1])

    large = {tensor for tensor in tensors if reduce and is_large(tensor) and not tensor.is_dynamic}
    shown = [(tensor, tensor.name) for tensor in tensors if tensor not in large or tensor in graph.inputs]
    ops = []
    for op in graph.ops:
        ops.append(op)
        for tensor in large.intersection(op.outputs):
            reductions = [_reduce(kind, tensor, len(tensor.shape) - 1) for kind in ("REDUCE_MIN", "REDUCE_MAX")]
            ops += reductions
            shown += [(reduction.outputs[0], tensor.name) for reduction in reductions]
    graph.ops = ops
    return shown


def _reduce(kind: str, tensor: Tensor, axes: int) -> Op:
    result = Tensor(f"{tensor.name}/{kind}", shape=(1,) * axes + tensor.shape[axes:])
    return Op(kind, [tensor, Tensor.constant("axes", np.arange(axes), "int32")], [result], {"keep_dims": True})


def _handle(tensor: Tensor, kind: str) -> Op:
    options = {"container": "qtools", "shared_name": f"{tensor.name}/{kind}".encode(errors="backslashreplace")}
    return Op("VAR_HANDLE", [], [Tensor("handle", "resource")], options)


def _accumulate(graph: Graph, tensor: Tensor) -> None:
    flat = Tensor("flat", shape=(tensor.size,), shape_signature=(-1,))
    graph.ops.append(Op("RESHAPE", [tensor, Tensor.constant("shape", [-1], "int32")], [flat]))
    for kind, merge in (("REDUCE_MIN", "MINIMUM"), ("REDUCE_MAX", "MAXIMUM")):
        handle, now = _handle(tensor, kind), _reduce(kind, flat, 1)
        before, after = Tensor("before", shape=(1,)), Tensor("after", shape=(1,))
        graph.ops += [
            handle,
            now,
            Op("READ_VARIABLE", [*handle.outputs], [before]),
            Op(merge, [before, *now.outputs], [after]),
            Op("ASSIGN_VARIABLE", [*handle.outputs, after], []),
        ]


def _reset_and_read(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The tensor's lowest and highest value during the run; the lowest is the greater if it was not reached."""
    ends = []
    for kind, start in (("REDUCE_MIN", _FLOAT_MAX), ("REDUCE_MAX", -_FLOAT_MAX)):
        handle = _handle(tensor, kind)
        ends.append(Tensor("end", shape=(1,)))
        reset = Op("ASSIGN_VARIABLE", [*handle.outputs, Tensor.constant("start", [start])], [])
        graph.ops = [handle, reset, *graph.ops, Op("READ_VARIABLE", [*handle.outputs], ends[-1:])]
    return ends
