"""A dilated convolution that the converter left as SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND."""

from dataclasses import replace

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.rules.tflite import RESHAPES
from qtools.graph import SAME, VALID, Model, Op, Tensor
from qtools.graph.shaping import ShapedOps, dims, template
from qtools.graph.splice import replace_ops
from qtools.text import counted

_AXES = {"CONV_2D": "hw", "DEPTHWISE_CONV_2D": "hw", "CONV_3D": "dhw"}


def restore_dilations(model: Model, context: Context) -> Remarks:
    count = 0
    for graph in model.graphs:
        consumers = graph.consumers()
        replacements: dict[Op, list[Op]] = {}
        for first in (op for op in graph.ops if op.kind == "SPACE_TO_BATCH_ND"):
            chain = [first]
            while chain[-1].kind != "BATCH_TO_SPACE_ND" and len(chain[-1].outputs) == 1:
                result = chain[-1].outputs[0]
                if (
                    len(consumers[result]) != 1
                    or result in graph.outputs
                    or consumers[result][0].input(0) is not result
                ):
                    break
                chain += consumers[result]
            if ops := _dilated(chain):
                replacements |= {op: ops if op is chain[-1] else [] for op in chain}
                count += 1
        replace_ops(graph, replacements)
    return [f"Rewrote {counted(count, 'convolution')} behind SPACE_TO_BATCH_ND with a dilation."] * bool(count)


def _dilated(chain: list[Op]) -> list[Op] | None:
    first, last, layers = chain[0], chain[-1], [op for op in chain[1:-1] if op.kind not in RESHAPES]
    if last.kind != "BATCH_TO_SPACE_ND" or len(layers) != 1 or layers[0].kind not in _AXES:
        return None
    (layer,), x, axes = layers, first.input(0), _AXES[layers[0].kind]
    if not all(t.is_constant for op in (first, layer, last) for t in op.operands[1:]):
        return None
    blocks, spatial = first.input(1).values, len(x.shape) - 2
    is_plain = all(layer.options.get(key, 1) == 1 for a in axes for key in (f"stride_{a}", f"dilation_{a}_factor"))
    if not is_plain or layer.options.get("padding") != VALID or not np.array_equal(blocks, last.input(1).values):
        return None
    # A convolution along one axis has had an axis of 1 put before or after that.
    unit = [a for a in range(len(axes)) if len(axes) == spatial + 1 and layer.input(0).shape[1 + a] == 1][:1]

    def widened(values: list[int], filler: int) -> list[int]:
        return [*values[: unit[0]], filler, *values[unit[0] :]] if unit else values

    def in_layer(tensor: Tensor) -> tuple[int, ...]:
        return (dims(tensor)[0], *widened(list(dims(tensor)[1:-1]), 1), dims(tensor)[-1])

    ends = ((first.outputs[0], layer.input(0)), (last.input(0), layer.outputs[0]))
    if len(blocks) != spatial or any(in_layer(outer)[1:] != dims(inner)[1:] for outer, inner in ends):
        return None
    widths = np.array([widened(side.tolist(), 0) for side in (first.input(2).values - last.input(2).values).T]).T
    if (widths < 0).any() or (unit and in_layer(x).count(-1) > 1):
        return None
    dilations = widened(blocks.tolist(), 1)
    reach = (np.array(layer.input(1).shape[len(axes) == 2 :][: len(axes)]) - 1) * dilations
    is_same = np.array_equal(widths, np.stack([reach // 2, reach - reach // 2], 1))
    ops = ShapedOps(last.outputs[0])
    x = ops.reshape(x, in_layer(x))
    x = x if is_same else ops.pad(x, [(0, 0), *widths.tolist(), (0, 0)])
    options = {f"dilation_{a}_factor": factor for a, factor in zip(axes, dilations, strict=True)}
    options = layer.options | options | {"padding": SAME if is_same else VALID}
    result = ops.add(layer.kind, x, *layer.inputs[1:], like=template(in_layer(last.outputs[0])), **options)
    ops[-1] = replace(ops[-1], version=max(layer.version, 2 if layer.kind == "DEPTHWISE_CONV_2D" else 1))
    return ops.give(ops.reshape(result, dims(last.outputs[0])) if unit else result)
