"""Telling a corrupt sample from a legitimately loud one."""

import numpy as np

from qtools.dtypes import Array

# Forgetting to normalize pixels makes a sample 50 to 255 times louder. Real events come in numbers, and closer by.
_GAP, _LARGEST_SHARE = 20, 0.02


def find_outliers(magnitudes: Array) -> dict[int, float]:
    """The positions of the few samples that stand far above all others, with how many times louder each is."""
    order = np.argsort(-magnitudes, kind="stable")
    ranked = magnitudes[order]
    for count in range(max(1, int(len(ranked) * _LARGEST_SHARE)), 0, -1):
        if len(ranked) >= count + 3 and ranked[count - 1] > _GAP * ranked[count] > 0:
            return {int(position): float(magnitudes[position] / ranked[count]) for position in order[:count]}
    return {}
