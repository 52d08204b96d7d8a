"""An exporter often adds a constant mask that masks nothing. The sum is a whole pass over the attention scores."""

from calibrate.context import Context, Remarks
from calibrate.rules.tflite import RESHAPES
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.splice import Ops, bypass, replace_ops
from qtools.text import counted


def remove_idle_masks(model: Model, context: Context) -> Remarks:
    count = 0
    for graph in model.graphs:
        uniform, idle, reshaped = _uniform_values(graph), dict[Op, Tensor](), dict[Op, Ops]()
        for op in (op for op in graph.ops if op.kind == "ADD" and not op.activation):
            data, mask = sorted(op.operands, key=lambda tensor: tensor in uniform)
            result = op.outputs[0]
            if uniform.get(mask) != 0 or mask.is_constant or data.size != result.size or data.is_dynamic:
                continue
            if data.shape == result.shape:
                idle[op] = data
            else:
                ops = reshaped[op] = Ops(result)
                ops.add("RESHAPE", data, ops.constant(result.shape, "int32"))
                ops.finish()
        replace_ops(graph, reshaped)
        bypass(graph, idle)
        count += len(idle) + len(reshaped)
    return [f"Removed {counted(count, 'ADD')} of a mask that masks nothing."] if count else []


def _uniform_values(graph: Graph) -> dict[Tensor, float]:
    """The tensors that are known to hold one value throughout, whatever the inputs are."""
    found: dict[Tensor, float] = {}

    def value(tensor: Tensor) -> float | None:
        if tensor.is_constant and tensor.size and (tensor.values == tensor.values.flat[0]).all():
            return float(tensor.values.flat[0])
        return found.get(tensor)

    for op in graph.ops:
        same = None
        if op.kind in RESHAPES or op.kind == "BROADCAST_TO":
            same = value(op.input(0))
        elif op.kind in ("SELECT", "SELECT_V2") and (condition := value(op.input(0))) is not None:
            same = value(op.input(1 if condition else 2))
        if same is not None and not op.outputs[0].is_dynamic:
            found[op.outputs[0]] = same
    return found
