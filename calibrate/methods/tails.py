"""Ranges from a model of each channel's tail, which also predicts the extremes of samples not yet seen.

Beyond the least of its most extreme samples, a channel's peaks are taken to fall off exponentially. The best bound
balances the squared error of clipping that tail against the rounding error of all the other values. So a large
tensor is clipped inside its observed range, and a small one gets room to spare.
"""

from dataclasses import dataclass

import numpy as np

from qtools.dtypes import Array

_TINY = 1e-300
_MOST_DOUBT, _HEAVY_TAIL = 8, 0.33  # at a decay of that share of the peak


@dataclass(frozen=True)
class Tails:
    """Each field is [2, channels]: distances below and above zero."""

    start: Array
    decay: Array  # the distance over which the tail falls by a factor of e
    count: Array  # how many samples pass `start`
    peak: Array

    @staticmethod
    def fit(peaks: Array) -> "Tails":
        """From [2, samples, channels], the most extreme samples' peaks."""
        peaks = np.maximum(peaks.astype(np.float64), 0)
        start = peaks.min(1)
        excess = peaks - start[:, None]
        total = excess.sum(1)
        # From two moments, so that a channel which fired only once gets a long tail, not a short one.
        decay = np.square(excess).sum(1) / np.maximum(2 * total, _TINY)
        return Tails(start, decay, total / np.maximum(decay, _TINY), peaks.max(1))

    @property
    def doubt(self) -> float:
        """How many times too small a channel's peak may be. Where few samples make the peaks, as when one in ten is
        loud, channels differ by chance alone."""
        return float(_MOST_DOUBT ** min(self.decay.sum() / (self.peak.sum() + _TINY) / _HEAVY_TAIL, 1) ** 4)

    def bounds(self, rounded: float, steps: int, limits: Array, *, jointly: bool) -> Array:
        """[2, channels], or `jointly` [2, 1]: the best bounds for an encoding of that many steps.

        `rounded` is how many of a channel's values are rounded for each that a sample's peak stands for. Beyond
        `limits` a channel has no values, or they stop mattering.
        """

        def together(array: Array, merge: np.ufunc) -> Array:
            return merge.reduce(array, axis=1, keepdims=True) if jointly else array

        rounding = rounded * (self.start.shape[1] if jointly else 1) / (12 * steps**2)
        decay = np.maximum(self.decay, _TINY)
        nearest = together(np.minimum(self.start, limits), np.maximum)
        furthest = together(np.minimum(self.peak + 8 * self.decay, limits), np.maximum)
        for _ in range(12):  # bisection on the slope of the error
            middle = (nearest + furthest) / 2
            excess = self.count * self.decay * np.exp(np.clip(self.start - middle, -99 * decay, 0) / decay)
            widen = together(excess * (middle < limits), np.add) > rounding * middle.sum(0)
            nearest, furthest = np.where(widen, middle, nearest), np.where(widen, furthest, middle)
        return furthest
