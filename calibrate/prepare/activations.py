"""A lone ReLU becomes part of the operator before it. In integers, XNNPACK has no kernel for it, and each one cuts the
delegate's graph in two."""

from calibrate.context import Context, Remarks
from calibrate.rules.rule import FLOAT
from qtools.graph import Activation, Model
from qtools.graph.splice import reader_counts
from qtools.text import counted

_CLAMPS = {"RELU": Activation.RELU, "RELU6": Activation.RELU6}
_HOSTS = {"ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}  # every kernel of these applies it


def fuse_activations(model: Model, context: Context) -> Remarks:
    count = 0
    for graph in model.graphs:
        producers, readers, fused = graph.producers(), reader_counts(graph), set()
        for op in (op for op in graph.ops if op.kind in _CLAMPS and op.input(0).dtype == FLOAT):
            host, is_private = (
                producers.get(op.input(0)),
                readers[op.input(0)] == 1 and op.input(0) not in graph.outputs,
            )
            if host and host.kind in _HOSTS and not host.activation and is_private:
                host.options = host.options | {"fused_activation_function": int(_CLAMPS[op.kind])}
                host.outputs = op.outputs
                fused.add(op)
        graph.ops = [op for op in graph.ops if op not in fused]
        count += len(fused)
    return [f"Fused {counted(count, 'lone ReLU')} into the operator before."] if count else []
