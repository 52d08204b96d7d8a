"""Tensors between which raw integers are copied, so that they need one encoding."""

import math
from collections.abc import Iterator

from calibrate.check.faults import Fault, on_target
from calibrate.check.site import encoding_text, scale, zero_point
from calibrate.plan.links import find_links
from calibrate.plan.records import tensor_at
from calibrate.rules.rule import REJECTED, SILENT
from calibrate.targets import Target
from qtools.dtypes import integer_limits
from qtools.graph import Model, Op, Tensor

_POOL_TOLERANCE = 1e-6


def sharing_faults(model: Model, twin: Model, target: Target) -> Iterator[tuple[Op, Fault]]:
    table = target.table
    tensors = dict(zip(twin.tensors(), model.tensors(), strict=True))
    ops = dict(zip(twin.ops(), model.ops(), strict=True))
    for link in find_links(twin, table, {}):
        op = ops[link.ops[0]]
        members = [tensors[t] for t in [*link.tensors, *map(tensor_at, link.ports)] if tensors[t].is_quantized]
        others = [t for t in members[1:] if (scale(t), zero_point(t)) != (scale(members[0]), zero_point(members[0]))]
        # Comparisons and the old uint8 CONCATENATION rescale their inputs.
        if not others or table.rules[op.kind].grid or (op.kind, members[0].dtype) == ("CONCATENATION", "uint8"):
            continue
        first = members[0]
        other = max(others, key=lambda tensor: _steps_off(first, tensor))
        unchecked = SILENT if _steps_off(first, other) > 0.5 else None
        is_checked = first.dtype in table.rules[op.kind].checks_sharing
        if target.is_micro and op.kind.endswith("POOL_2D") and zero_point(first) == zero_point(other):
            is_checked = abs(scale(first) - scale(other)) > _POOL_TOLERANCE
        problem = f"It copies stored integers between {encoding_text(other)} and {encoding_text(first)}."
        fix = "Give both the same scale and zero point, or put a QUANTIZE between them."
        yield op, on_target("shared-encoding", problem, fix, REJECTED if is_checked else unchecked)


def _steps_off(first: Tensor, second: Tensor) -> float:
    """How far the two readings of one stored integer can lie apart."""
    ends = [[(end - zero_point(t)) * scale(t) for t in (first, second)] for end in integer_limits(first.dtype)]
    return max(abs(a - b) for a, b in ends) / scale(first) if scale(first) > 0 else math.inf
