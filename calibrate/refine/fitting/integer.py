"""Weights and bias for one all-integer layer: layer reconstruction, GPTQ and bias correction."""

from collections.abc import Sequence, Set

import numpy as np

from calibrate.methods.gptq import Hessian, clip_for_few_levels, limit_rows
from calibrate.methods.weights import IntegerWeights, round_to_nearest
from calibrate.plan import Plan
from calibrate.refine.fitting.patches import Observed
from calibrate.rewrite import real_weights, safe_scales
from qtools.dtypes import Array, integer_limits
from qtools.graph import Op

_GROWTH = 1.8  # of a weight scale by refitting: the plan leaves room for twice the multiplier


def fit_integer_layer(
    plan: Plan, op: Op, seen: Observed, steps: Set[str], others: Sequence[Array], given: IntegerWeights | None
) -> IntegerWeights:
    """`others` are the float patches of the weights' other readers. With `given` weights, only the bias is fitted."""
    layer, dtype = plan.weight_sets[op].layers[op], plan.weight_type(op)
    matrix, bias = real_weights(op, layer)
    input_scale, limit = plan.read_as[op, layer.data].scale, integer_limits(dtype)[1]
    unit = safe_scales(plan, op, matrix)[..., None]
    weights = wanted = matrix / unit
    exact, patches = seen.exact, seen.patches
    exact /= np.float32(input_scale)
    exact -= patches
    residual = exact @ weights.swapaxes(1, 2)
    limit_rows(residual)
    mean = patches.mean(1, keepdims=True)
    if given:
        integers, scales = given.matrix, given.scales
    else:
        hessian = Hessian(
            patches, seen.checked * ("correction" in steps), [x / np.float32(input_scale) for x in others]
        )
        if "correction" in steps:
            wanted = np.clip(weights + hessian.regress(residual), -_GROWTH * limit, _GROWTH * limit)
        if "rounding" in steps:
            scales = safe_scales(plan, op, unit * (clip_for_few_levels(wanted, limit) if limit < 127 else wanted))
            if plan.per_channel(op):
                scales = scales * hessian.best_stretch(wanted * (unit / scales[..., None]), limit)
            integers = hessian.round(wanted * (unit / scales[..., None]), (-limit, limit), pairs=plan.limits_pairs(op))
        else:
            scales = safe_scales(plan, op, wanted * unit)
            integers = round_to_nearest(wanted * unit, scales, dtype)
    drift = ((weights - integers * (scales[..., None] / unit)) @ mean.swapaxes(1, 2))[..., 0]
    if "correction" in steps:
        drift += residual.mean(1)
    return IntegerWeights(integers, scales, bias + drift * (unit[..., 0].astype(np.float64) * input_scale))
