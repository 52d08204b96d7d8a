"""A stream is a set of tensors joined by sums and moves that keep the last axis, such as a transformer's residuals.

Whatever is done to the channels of all its sources happens to every tensor in it, and its readers can undo it.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, field

import numpy as np

from calibrate.prepare.norms.algebra import dims
from calibrate.prepare.norms.standins import (
    AFFINE,
    NORM,
    affine,
    bias_of,
    has_weights,
    is_dense,
    set_constant,
    with_width,
)
from calibrate.rules.tflite import RESHAPES, layer_of
from qtools.dtypes import Array
from qtools.graph import Graph, Op, Tensor
from qtools.graph.splice import Ops, replace_ops


@dataclass
class Stream:
    graph: Graph
    tensors: list[Tensor]
    inside: list[Op] = field(default_factory=list)
    sources: list[Op] = field(default_factory=list)  # layers and AFFINE
    entries: list[Tensor] = field(default_factory=list)  # made by anything else
    readers: list[Op] = field(default_factory=list)  # NORM, AFFINE and dense layers

    @property
    def norms(self) -> list[Op]:
        return [op for op in self.readers if op.kind == NORM]

    def centre(self) -> None:
        """Centre the rows where they are written, if only centring norms would notice and that takes fewer means."""
        layers = [op for op in self.sources if op.kind == "FULLY_CONNECTED" or _is_plain_convolution(op)]
        others = self.entries + [op.outputs[0] for op in self.sources if op not in layers]
        if len(others) >= len(self.readers) or not all(op.options.get("centred") for op in self.readers):
            return
        for op in layers:
            set_constant(op, 1, op.input(1).values - op.input(1).values.mean(0))
            set_constant(op, 2, bias_of(op) - bias_of(op).mean())
        self._change_constants(lambda values: values - values.mean(-1, keepdims=True))
        for tensor in others:
            ops, last = Ops(tensor), [len(tensor.shape) - 1]
            mean = ops.add("MEAN", tensor, ops.constant(last, "int32"), like=with_width(tensor, "", 1), keep_dims=True)
            ops.add("SUB", tensor, mean)
            self._pass_through(tensor, ops)
        for op in self.readers:
            op.options["centred"] = False

    def shrink(self, scales: Array) -> None:
        """Divide each channel by its scale. A NORM leaves its result so scaled, for the caller to undo."""
        for op in self.sources:
            scale_outputs(op, 1 / scales)
        self._change_constants(lambda values: values / scales.astype(np.float32))
        for tensor in self.entries:
            self._pass_through(tensor, [affine(tensor, tensor.like(f"{tensor.name}/scaled"), 1 / scales, 0 * scales)])
        for op in self.readers:
            scale_inputs(op, scales)

    def _change_constants(self, change: Callable[[Array], Array]) -> None:
        """The constant terms of sums, and the tables that are looked up."""
        for op in self.inside:
            for index in (index for index in _carried(op) if op.input(index).is_constant):
                set_constant(op, index, change(op.input(index).values))

    def _pass_through(self, tensor: Tensor, ops: list[Op]) -> None:
        users = [op for op in self.graph.ops if tensor in op.inputs and op in self.inside + self.readers]
        for op in users:
            op.inputs = [ops[-1].outputs[0] if operand is tensor else operand for operand in op.inputs]
        replace_ops(self.graph, {users[0]: [*ops, users[0]]})


def scale_outputs(op: Op, factors: Array) -> None:
    if op.kind == AFFINE:
        op.options |= {key: op.options[key] * factors for key in ("gain", "offset")}
        return
    weights = op.input(1).values
    axes = () if op.kind == "DEPTHWISE_CONV_2D" else tuple(range(1, weights.ndim))
    set_constant(op, 1, weights * np.expand_dims(factors.astype(np.float32), axes))
    set_constant(op, 2, bias_of(op) * factors)


def scale_inputs(op: Op, factors: Array) -> None:
    if op.kind in (AFFINE, NORM):
        key = "gain" if op.kind == AFFINE else "scales"
        op.options[key] = op.options[key] * factors
    else:
        set_constant(op, 1, op.input(1).values * factors.astype(np.float32))


def find_streams(graph: Graph, shared: Set[Tensor]) -> list[Stream]:
    """The streams that norms read, and that nothing reads but stand-ins and dense layers. Operators with `shared`
    weights, which may not change, stay outside."""
    producers, consumers = graph.producers(), graph.consumers()
    streams: list[Stream] = []
    seen: set[Tensor] = set()
    for norm in (op for op in graph.ops if op.kind == NORM and op.input(0) not in seen):
        stream, escapes = Stream(graph, [norm.input(0)]), False
        for tensor in stream.tensors:  # grows as tensors are found
            maker = producers.get(tensor)
            linked = [
                op for op in [maker, *consumers[tensor]] if op and _carried(op) and shared.isdisjoint(op.operands)
            ]
            others = [op for op in consumers[tensor] if op not in linked and op.kind != "SHAPE"]
            if maker and (maker in linked or (_is_source(maker) and shared.isdisjoint(maker.operands))):
                stream.sources += [] if maker in linked else [maker]
                stream.readers += others
                escapes |= tensor in graph.outputs
            else:  # the stream gets a copy, so the tensor's other readers are no concern
                stream.entries.append(tensor)
                stream.readers += [op for op in others if op.kind == NORM]
            for op in (op for op in linked if op not in stream.inside):
                stream.inside.append(op)
                ends = dict.fromkeys([*map(op.input, _carried(op)), *op.outputs])
                stream.tensors += [end for end in ends if not end.is_constant and end not in stream.tensors]
        seen.update(stream.tensors)
        escapes |= not all(shared.isdisjoint(op.operands) for op in stream.readers)
        if not escapes and all(op.kind in (NORM, AFFINE) or is_dense(op) for op in stream.readers):
            streams.append(stream)
    return streams


def _is_source(op: Op) -> bool:
    is_layer = (layer := layer_of(op)) is not None and not layer.is_transposed and has_weights(op)
    return (is_layer or op.kind == AFFINE) and not op.activation


def _is_plain_convolution(op: Op) -> bool:
    return op.kind == "CONV_2D" and op.input(0).shape[-1] == op.input(1).shape[-1]


def _carried(op: Op) -> list[int]:
    """The inputs whose rows the operator only adds, averages or moves; none if it does anything else."""
    if not op.operands or [tensor.dtype for tensor in op.outputs] != ["float32"] or op.activation:
        return []
    last, setting = len(op.input(0).shape) - 1, op.operands[-1]
    positions = [0]
    match op.kind:
        case "ADD" | "SUB" | "CONCATENATION":  # joining along the last axis changes the width
            positions = list(range(len(op.inputs)))
        case "MUL" if dims(op.input(1))[-1:] == (1,):  # by a factor for each row
            pass
        case "EMBEDDING_LOOKUP":
            positions = [1]
        case "GATHER" if op.options.get("axis", 0) not in (-1, last):
            pass
        case "TRANSPOSE" if setting.is_constant and setting.values[-1] == last:
            pass
        case "MEAN" | "SUM" if setting.is_constant and last not in setting.values.ravel() % (last + 1):
            pass
        case "STRIDED_SLICE" if (
            setting.is_constant and (setting.values > 0).all() and not op.options.get("ellipsis_mask")
        ):
            positions = [] if op.options.get("shrink_axis_mask", 0) >> last & 1 else [0]
        case kind if kind in RESHAPES or kind in ("SLICE", "BROADCAST_TO"):
            pass
        case _:
            return []
    return positions if len({dims(t)[-1:] for t in [*map(op.input, positions), *op.outputs]}) == 1 else []
