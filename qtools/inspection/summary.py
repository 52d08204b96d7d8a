"""A model at a glance: its interface, its operators and the memory that it needs."""

from collections import Counter
from itertools import accumulate
from typing import Any

from qtools.graph import Graph, Model, Tensor
from qtools.inspection.listings import tensor_bytes, tensor_indices
from qtools.inspection.weights import weight_forms


def summarize(model: Model) -> dict[str, Any]:
    indices = [tensor_indices(graph) for graph in model.graphs]
    # Tensors that share a buffer count once.
    constants = {t.buffer_index or t: t for index in indices for t in index if t.is_constant}
    by_type: Counter[str] = Counter()
    for tensor in constants.values():
        by_type[tensor.dtype] += tensor_bytes(tensor) or 0
    return {
        "format": model.format,
        "description": model.description,
        "subgraphs": [_subgraph(number, graph, indices[number]) for number, graph in enumerate(model.graphs)],
        "signatures": [
            {
                "key": signature.key,
                "subgraph": signature.graph,
                "inputs": {key: indices[signature.graph][t] for key, t in signature.inputs.items()},
                "outputs": {key: indices[signature.graph][t] for key, t in signature.outputs.items()},
            }
            for signature in model.signatures
        ],
        "operator_counts": dict(Counter(op.label for op in model.ops()).most_common()),
        "constant_bytes": by_type.total(),
        "constant_bytes_by_type": dict(by_type.most_common()),
        "weights": weight_forms(model),
        "metadata": [name for name, _ in model.metadata],
        "attached_files": list(model.attached_files),
    }


def _subgraph(number: int, graph: Graph, index: dict[Tensor, int]) -> dict[str, Any]:
    sizes = {tensor: tensor_bytes(tensor) or 0 for tensor in graph.tensors() if not tensor.is_constant}
    return {
        "index": number,
        "name": graph.name,
        "inputs": [_end(tensor, index[tensor]) for tensor in graph.inputs],
        "outputs": [_end(tensor, index[tensor]) for tensor in graph.outputs],
        "operators": len(graph.ops),
        "tensors": len(index),
        "activation_bytes": sum(sizes.values()),
        "peak_activation_bytes": _peak(graph, sizes),
        "channels_first": bool(graph.extra.get("dataFormat")),
    }


def _end(tensor: Tensor, index: int) -> dict[str, Any]:
    quantization = tensor.quantization if tensor.is_quantized else None
    return {
        "index": index,
        "name": tensor.name,
        "type": tensor.dtype,
        "shape": tensor.shape,
        "shape_signature": tensor.shape_signature,
        "scale": quantization and quantization.scale,
        "zero_point": quantization and quantization.zero_point,
    }


def _peak(graph: Graph, sizes: dict[Tensor, int]) -> int:
    """The most that is alive at one operator, if each tensor lives from its first use to its last."""
    variables = [tensor for tensor in sizes if tensor.is_variable]
    steps = [graph.inputs + variables, *(op.operands + op.outputs for op in graph.ops), graph.outputs + variables]
    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    for step, tensors in enumerate(steps):
        for tensor in tensors:
            first.setdefault(tensor, step)
            last[tensor] = step
    changes = [0] * (len(steps) + 1)
    for tensor in first:
        changes[first[tensor]] += sizes.get(tensor, 0)
        changes[last[tensor] + 1] -= sizes.get(tensor, 0)
    return max(accumulate(changes))
