"""What is known of a model's tensors, by tensor name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from calibrate.methods.ranges import Histogram
from qtools.dtypes import EVERYTHING, Array, Range

BINS = 2048
TAIL = 10
_LEAST_SHARE, _PEAK_DEVIATIONS = 0.02, 8


@dataclass(frozen=True)
class Statistics:
    names: list[str]
    samples: Array  # the index of the sample behind each row of `lows` and `highs`
    lows: Array  # [samples, names]; lows > highs where a sample did not reach the tensor
    highs: Array
    # [2, up to TAIL, channels]: how far below and above zero each channel went in its most extreme samples
    peaks: dict[str, Array] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    lowest_row_peaks: dict[str, float] = field(default_factory=dict)  # of softmax inputs: the least maximum of a row
    grids: dict[str, float] = field(default_factory=dict)  # of inputs whose values are all multiples of one step
    logits: dict[str, Array] = field(default_factory=dict)  # of a classifier: all samples' values, flat; never saved
    logit_ranges: dict[str, Range] = field(default_factory=dict)  # of those: what serves an 8-bit softmax best
    # [2, channels]: the outputs' error power for a unit of noise power in each channel, and the channel's variance
    saliency: dict[str, Array] = field(default_factory=dict)

    @staticmethod
    def of_nothing(samples: Sequence[int]) -> "Statistics":
        return Statistics([], np.asarray(samples), *np.empty((2, len(samples), 0), np.float32))

    @cached_property
    def channels(self) -> dict[str, Array]:
        """[2, channels]: lowest and highest."""
        return {name: np.stack([-peaks[0].max(0), peaks[1].max(0)]) for name, peaks in self.peaks.items()}

    def felt(self, name: str, channels: int) -> Array:
        """A tensor's `saliency`. Few samples measured that, so no channel counts for nothing. Where it was not
        measured, every tensor counts by its relative error, and a channel's deviation follows from its peak."""
        if (own := self.saliency.get(name)) is not None and own.shape[1] == channels:
            return np.asarray(own + _LEAST_SHARE * own.mean(1, keepdims=True))
        peaks = np.minimum(self.peaks.get(name, np.ones((1, 1, 1))).max((0, 1)), 1e15).astype(np.float64)
        variances = (
            np.square(peaks / _PEAK_DEVIATIONS)
            if len(peaks) == channels
            else np.full(channels, np.square(peaks.max() / _PEAK_DEVIATIONS))
        )
        return np.stack([np.full(channels, 1 / (variances.sum() + 1e-30)), variances])

    def within(self, bounds: Mapping[str, Range]) -> "Statistics":
        """As if the named tensors had been clipped."""
        low, high = np.array([bounds.get(name, EVERYTHING) for name in self.names], np.float32).reshape(-1, 2).T
        clipped = {
            name: np.minimum(self.peaks[name], np.array([-ends[0], ends[1]], np.float32)[:, None, None])
            for name, ends in bounds.items()
            if name in self.peaks
        }
        return replace(
            self, lows=np.maximum(self.lows, low), highs=np.minimum(self.highs, high), peaks=self.peaks | clipped
        )

    def scaled(self, factors: Mapping[str, Array]) -> "Statistics":
        """After channels are multiplied. Only the peaks follow from the factors, so each sample gets the largest."""
        peaks = {name: self.peaks[name] * own for name, own in factors.items()}
        lows, highs = self.lows.copy(), self.highs.copy()
        for column, name in enumerate(self.names):
            if name in peaks:
                lows[:, column], highs[:, column] = -peaks[name][0].max(), peaks[name][1].max()
        saliency = {n: self.saliency[n] * [own**-2.0, own**2] for n, own in factors.items() if n in self.saliency}
        return replace(self, lows=lows, highs=highs, peaks=self.peaks | peaks, saliency=self.saliency | saliency)

    def with_copy(self, source: str, name: str) -> "Statistics":
        """With one more tensor, which has the extremes of `source`."""
        order = [*range(len(self.names)), self.names.index(source)]
        peaks = self.peaks | {name: self.peaks[source]}
        return replace(
            self, names=[*self.names, name], lows=self.lows[:, order], highs=self.highs[:, order], peaks=peaks
        )

    def ranges(self) -> dict[str, Range]:
        """Min and max of every tensor that was reached."""
        lows, highs = self.lows.min(0, initial=np.inf).tolist(), self.highs.max(0, initial=-np.inf).tolist()
        return {name: (low, high) for name, low, high in zip(self.names, lows, highs, strict=True) if not low > high}

    def per_sample(self) -> dict[str, tuple[Array, Array]]:
        """For each tensor, the lows and highs of the samples that reached it."""
        return {
            name: (lows[lows <= highs], highs[lows <= highs])
            for name, lows, highs in zip(self.names, self.lows.T, self.highs.T, strict=True)
        }
