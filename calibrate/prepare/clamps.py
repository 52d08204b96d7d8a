"""MINIMUM and MAXIMUM share one encoding with their bound, so a huge bound that never binds is removed."""

import numpy as np

from calibrate.collect import observed_ranges
from calibrate.context import Context, Remarks
from calibrate.prepare.masks.trace import SMALLEST_FILL
from calibrate.rules.rule import FLOAT, HUGE
from qtools.dtypes import EVERYTHING
from qtools.graph import Model, Op, Tensor
from qtools.graph.edit import name_uniquely
from qtools.graph.splice import bypass
from qtools.text import counted

_FAR = 4  # times the largest measured value; the integer type saturates long before


def remove_idle_clamps(model: Model, context: Context) -> Remarks:
    found = {op: index for op in model.ops() if (index := _far_bound(op)) is not None}
    doubtful = [op.input(1 - index) for op, index in found.items() if np.abs(op.input(index).values).min() < HUGE]
    ranges = {}
    if doubtful:
        name_uniquely(model)
        ranges = observed_ranges(context, model, {tensor.name for tensor in doubtful})
    idle: dict[Op, Tensor] = {}
    count = 0
    for op, index in found.items():
        data, bound = op.input(1 - index), op.input(index)
        side = 1 if op.kind == "MINIMUM" else -1
        reach = np.abs(ranges.get(data.name, EVERYTHING)).max()
        far = side * bound.values >= min(HUGE, max(SMALLEST_FILL, _FAR * reach))
        if far.all() and data.shape == op.outputs[0].shape and (bound.size == 1 or not data.is_dynamic):
            idle[op] = data
        elif far.any() and reach < HUGE:  # only some elements are unbounded
            op.inputs[index] = Tensor.constant(bound.name, np.where(far, side * 1.5 * reach, bound.values))
        else:
            continue
        count += 1
    for graph in model.graphs if idle else []:
        bypass(graph, idle)
    return [f"Removed {counted(count, 'huge MINIMUM or MAXIMUM bound')} that no value reaches."] if count else []


def _far_bound(op: Op) -> int | None:
    if op.kind not in ("MINIMUM", "MAXIMUM") or op.outputs[0].dtype != FLOAT:
        return None
    side = 1 if op.kind == "MINIMUM" else -1
    bounds = (i for i in (0, 1) if op.input(i).is_constant and not op.input(1 - i).is_constant)
    return next((index for index in bounds if (side * op.input(index).values >= SMALLEST_FILL).any()), None)
