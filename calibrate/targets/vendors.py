"""Faults of the kernels that boards run in place of TFLite Micro's portable ones, beyond per-channel dense layers."""

from collections.abc import Callable
from dataclasses import dataclass

from qtools.graph import Model, Op, Tensor
from qtools.graph.edit import name_uniquely
from qtools.graph.splice import replace_ops


@dataclass(frozen=True)
class VendorFault:
    kind: str
    applies: Callable[[Op], bool]  # asked of an integer operator
    problem: str
    fix: str


def _trips_an_assertion(op: Op) -> bool:
    """For int8 with one scale, CMSIS-NN's kernel asserts that its scratch buffer is the model's fifth or later."""
    weights, rank = op.input(1), len(op.outputs[0].shape)
    one_scale = bool(weights.quantization and weights.quantization.scale.size == 1)
    takes_scratch = op.outputs[0].dtype == weights.dtype == "int8" and one_scale and weights.shape[-1] % 4 == 0
    return not 2 <= rank <= 4 or (rank > 2 and takes_scratch)


FAULTS = (
    VendorFault(
        "FULLY_CONNECTED",
        _trips_an_assertion,
        "Its output is not of rank 2, on which CMSIS-NN's kernel can abort unless it is built with NDEBUG.",
        "Write rank 2 and reshape it, as `qtools calibrate --target tflm` does.",
    ),
)


def avoid_vendor_faults(model: Model) -> None:
    """In place, on a quantized model. The numbers stay the same."""
    for graph in model.graphs:
        readers, replacements = graph.consumers(), {}
        for op in graph.ops:
            if op.kind == "FULLY_CONNECTED" and op.outputs[0].shape and _trips_an_assertion(op):
                result = op.outputs[0]
                only_reshaped = result not in graph.outputs and all(r.kind == "RESHAPE" for r in readers[result])
                replacements[op] = _with_rank_2(op, only_reshaped, result in graph.outputs)
        replace_ops(graph, replacements)
    name_uniquely(model)


def _with_rank_2(op: Op, only_reshaped: bool, is_output: bool) -> list[Op]:
    result = op.outputs[0]
    rows = (result.size // max(result.shape[-1], 1), result.shape[-1])
    op.options["keep_num_dims"] = False
    if only_reshaped:
        result.shape, result.shape_signature = rows, None
        return [op]
    op.outputs = [result.like(f"{result.name}/rows", shape=rows, shape_signature=None)]
    if not is_output:  # reports find the layer by its output's name
        op.outputs[0].name, result.name = result.name, f"{result.name}/reshaped"
    shape = Tensor.constant(f"{result.name}/shape", result.shape, "int32")
    return [op, Op("RESHAPE", [op.outputs[0], shape], [result])]
