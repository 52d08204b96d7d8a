"""int8 weights that cannot saturate on x86 without VNNI.

There VPMADDUBSW multiplies two neighbouring weights of a row by uint8 inputs, and adds the two products in 16 bits.
The usual cure gives all weights 7 bits. It is enough to limit the sum of each such pair, which few pairs come near.
"""

import numpy as np

from qtools.dtypes import Array

LARGEST_PAIR = 32767 // 255


def pair_peaks(matrix: Array) -> Array:
    """For each row, the largest size of a pair's sum. If that is 127 steps, rounding leaves it within the limit."""
    sums = matrix[..., :-1:2] + matrix[..., 1::2]
    return np.asarray(np.abs(sums, out=sums).max(-1, initial=0))
