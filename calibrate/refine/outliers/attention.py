"""An int8 softmax rounds weights below 1/512 to zero, and over many keys that loses much of a row's mass.

A row of weights sums to one, so the values' mean can be taken out before the product and added after it. What is lost
then counts as attention to the average value, where it counted as attention to nothing.
"""

from calibrate.rules.tflite import RESHAPES
from qtools.graph import Graph, Op
from qtools.graph.splice import Ops, replace_ops

_FEWEST_KEYS = 128


def centre_values(graph: Graph) -> int:
    """Returns in how many attentions."""
    producers, replacements = graph.producers(), dict[Op, Ops]()
    for op in (op for op in graph.ops if op.kind == "BATCH_MATMUL" and not op.options.get("adj_x")):
        (weights, values), source = op.operands, producers.get(op.input(0))
        while source and source.kind in RESHAPES:
            source = producers.get(source.input(0))
        if not source or source.kind != "SOFTMAX" or op.options.get("adj_y") or values.is_constant or values.is_dynamic:
            continue
        if weights.shape[-2] == weights.shape[-1] == source.outputs[0].shape[-1] >= _FEWEST_KEYS:
            ops = replacements[op] = Ops(op.outputs[0])
            one_row = values.like("", shape=(*values.shape[:-2], 1, values.shape[-1]))
            mean = ops.add("MEAN", values, ops.constant([len(values.shape) - 2], "int32"), like=one_row, keep_dims=True)
            ops.add("ADD", ops.add(op.kind, weights, ops.add("SUB", values, mean, like=values), **op.options), mean)
            ops.finish()
    replace_ops(graph, replacements)
    return len(replacements)
