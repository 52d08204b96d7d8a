"""An output's columns one by one. Where they are in different units, its one SQNR is that of the largest alone."""

from dataclasses import dataclass

import numpy as np

from qtools.dtypes import Array

_MOST_COLUMNS = 128
_DWARFED = 16  # a column this much smaller than the largest has four bits or fewer
_LIVE = 0.9  # the share of its values that are not zero; a unit that is mostly off is no measurement


@dataclass
class Columns:
    """Sums over the samples, for each index of the last axis."""

    sums: Array  # rows: signal, noise, values that are not zero, all values
    low: Array
    high: Array

    @staticmethod
    def of(wanted: Array, got: Array) -> "Columns | None":
        if wanted.dtype.kind != "f" or wanted.shape != got.shape or not wanted.size:
            return None
        if not wanted.ndim or not 2 <= wanted.shape[-1] <= _MOST_COLUMNS or not np.isfinite(wanted).all():
            return None
        want, have = (values.reshape(-1, wanted.shape[-1]).astype(np.float64) for values in (wanted, got))
        terms = [
            np.square(want),
            np.square(np.nan_to_num(want - have, nan=1e15).clip(-1e15, 1e15)),
            want != 0,
            np.ones_like(want),
        ]
        return Columns(np.sum(terms, 1), want.min(0), want.max(0))

    def add(self, other: "Columns") -> None:
        if self.sums.shape == other.sums.shape:
            self.sums += other.sums
            self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)

    @property
    def reach(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))

    def worst(self) -> float:
        """The lowest SQNR in dB of a column that has any signal."""
        signal, noise = self.sums[:2, self.sums[0] > 0]
        return float(10 * np.log10((signal / (noise + 1e-20 * signal)).min(initial=1e20)))

    def dwarfed(self) -> dict[int, float]:
        """The SQNR in dB of each column that is far smaller than another. Small probabilities are just unlikely."""
        signal, noise, live, count = self.sums
        if self.low.min() >= 0 and self.high.max() <= 1:
            return {}
        spans = self.high - self.low  # a logit may happen to stay near zero, but it varies as the others do
        is_small = (self.reach * _DWARFED < self.reach.max()) & (spans * _DWARFED <= spans.max())
        small = np.flatnonzero(is_small & (live >= _LIVE * count))
        return {
            int(column): float(10 * np.log10((signal[column] + 1e-30) / (noise[column] + 1e-30))) for column in small
        }
