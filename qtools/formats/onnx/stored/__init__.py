"""Quantized weights beside float activations. In memory each use of them is one operator; a file has several nodes.

| In memory | In the file |
|---|---|
| Gemm with 8-bit weights | DynamicQuantizeLinear, MatMulInteger, Cast, Mul |
| Gemm with weights in blocks | MatMulNBits |
| Gather from an 8-bit table | Gather, Cast, Mul |
| Gather from a table in blocks | GatherBlockQuantized |
| DEQUANTIZE with the option `AT_LOAD` | Cast and Mul, which a runtime folds; DequantizeLinear would run at every call |
"""

import numpy as np

from qtools.dtypes import BITS, Bytes
from qtools.graph import Op, Tensor

CONTRIB = "com.microsoft"
AT_LOAD = "at_load"
PER_ROW = "per_row"  # an option of Gemm: each row of the input is brought to one size before all get one range


def stored_weights(op: Op) -> Tensor | None:
    """The quantized constant that a Gemm or a Gather with float activations reads."""
    if op.kind not in ("Gemm", "Gather") or len(op.operands) < 2 or not op.outputs or op.outputs[0].is_quantized:
        return None
    weights, other = op.operands[:2] if op.kind == "Gather" else op.operands[1::-1]
    return weights if weights.is_constant and weights.is_quantized and not other.is_quantized else None


def other_sign(packed: Bytes, dtype: str) -> Bytes:
    """Two's complement <-> counted from the lowest value, as the kernels for blocks want: each top bit flips."""
    return packed ^ np.uint8(sum(1 << bit for bit in range(BITS[dtype] - 1, 8, BITS[dtype])))
