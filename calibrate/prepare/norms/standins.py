"""Each norm becomes two stand-in operators, which are easy to edit and which `lowering` spells out again.

NORM:   x / sqrt(sum((scales * x)^2) + epsilon) along the last axis, after centring if it is `centred`.
        With a `knee`, x is first divided in the same way with the knee for epsilon.
AFFINE: gain * x + offset, by channel.
"""

from collections.abc import Set
from typing import Any

import numpy as np

from calibrate.prepare.norms.algebra import dims, find_norms
from qtools.dtypes import Array
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.edit import drop_dead_ops
from qtools.graph.splice import replace_ops

NORM, AFFINE = "NORM", "AFFINE"


def gather_norms(graph: Graph, shared: Set[Tensor]) -> int:
    """Put the stand-ins in the place of every norm, and return how many there were."""
    norms, producers = find_norms(graph), graph.producers()
    replacements: dict[Op, list[Op]] = {}
    for norm in norms:
        width = norm.source.shape[-1]
        normalized = norm.source.like(f"{next(iter(norm.results)).name}/normalized", quantization=None)
        options = {"centred": norm.centred, "epsilon": width * (norm.epsilon or 0), "scales": np.ones(width)}
        first = [Op(NORM, [norm.source], [normalized], options)]
        for result, (gain, offset) in norm.results.items():
            old = producers[result]
            replacements[old] = [*first, affine(normalized, result, gain * np.sqrt(width), offset, old.activation)]
            first = []
    if norms:
        replace_ops(graph, replacements)
        _fold_affines(graph, shared)
        drop_dead_ops(graph)
    return len(norms)


def has_norms(model: Model) -> bool:
    return any(op.kind == NORM for op in model.ops())


def affine(source: Tensor, result: Tensor, gain: Array, offset: Array, activation: int = 0) -> Op:
    return Op(AFFINE, [source], [result], {"gain": gain, "offset": offset, "fused_activation_function": activation})


def is_dense(op: Op) -> bool:
    """A FULLY_CONNECTED with constant weights and bias, whose rows are those of its input."""
    return op.kind == "FULLY_CONNECTED" and has_weights(op) and op.input(1).shape[-1] == dims(op.input(0))[-1]


def has_weights(op: Op) -> bool:
    return all(tensor.is_constant and tensor.dtype == "float32" for tensor in op.operands[1:])


def set_constant(op: Op, index: int, values: Any) -> None:
    """Constants may be shared, so the operator gets a new one."""
    op.inputs += [None] * (index + 1 - len(op.inputs))
    old = op.inputs[index]
    op.inputs[index] = Tensor.constant(old.name if old else f"{op.outputs[0].name}/bias", values)


def bias_of(op: Op) -> Array:
    bias = op.optional_input(2)
    return bias.values.ravel() if bias else np.zeros(op.outputs[0].shape[-1], np.float32)


def with_width(tensor: Tensor, name: str, width: int) -> Tensor:
    signature = tensor.shape_signature and (*tensor.shape_signature[:-1], width)
    return tensor.like(name, shape=(*tensor.shape[:-1], width), shape_signature=signature)


def _fold_affines(graph: Graph, shared: Set[Tensor]) -> None:
    """Dense layers take over the gain and offset, and read the norm itself."""
    producers = graph.producers()
    for op in filter(is_dense, graph.ops):
        source = producers.get(op.input(0))
        if source and source.kind == AFFINE and not source.activation and op.input(1) not in shared:
            if op.options.get("keep_num_dims") and dims(source.input(0)) != dims(op.input(0)):
                continue
            weights = op.input(1).values
            set_constant(op, 2, bias_of(op) + weights @ source.options["offset"])
            set_constant(op, 1, weights * source.options["gain"].astype(np.float32))
            op.inputs[0] = source.input(0)
