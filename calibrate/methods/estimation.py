"""The SQNR that other data of the same kind will show, and a bound below it, from few samples."""

import math
from dataclasses import dataclass

import numpy as np

from qtools.dtypes import Array

_LEADING = 8  # classes of a row that hold nearly all its probability
_ROWS, _DRAWS = 2048, 8
_TRUST = 16  # samples; the simulation counts as this many beside those that were measured
_UNSEEN = 3.0  # samples' worth of error, that a set may have missed
_UNSEEN_RANGE = 12.0  # the same, for the samples that set the ranges
_STANDARD_ERRORS, _LEAST_WIN_DB = 2.0, 0.25


@dataclass(frozen=True)
class Estimate:
    """Powers of the error, over that of the signal."""

    likely: float
    high: float
    each: Array  # a steady sign of it for each measured sample, to compare candidates by


def from_outputs(powers: Array, calibrated: float) -> Estimate:
    """`powers` is [samples, 2], of the signal and the error."""
    count, (signal, noise) = len(powers), powers.mean(0)
    if not (signal and noise):
        return Estimate(noise / (signal or 1e-30), noise / (signal or 1e-30), powers[:, 1])
    spread = float(np.diff(powers / (signal, noise)).std()) / math.sqrt(max(count - 1, 1))
    margin = 1 + _STANDARD_ERRORS * spread + _UNSEEN / count + _UNSEEN_RANGE / calibrated
    return Estimate(noise / signal, noise / signal * margin, powers[:, 1])


def through_softmax(
    powers: Array, wanted: Array, errors: Array, others: Array, step: float, calibrated: float
) -> Estimate | None:
    """A classifier's error lies in the few samples that it is unsure of, but the noise on its logits is steady.

    That noise is the `errors` [samples, rows, classes], NaN where unknown. It is carried through the softmax on
    the float logits of those and the `others` [rows, classes]. `step` is that of the probabilities.
    """
    near = np.take_along_axis(errors, np.argsort(-wanted, axis=-1)[..., :_LEADING], -1)
    known = np.isfinite(near).sum(-1, keepdims=True)
    squares = np.nansum(np.square(near - np.nansum(near, -1, keepdims=True) / np.maximum(known, 1)), (1, 2))
    freedom = np.maximum(known - 1, 0).sum((1, 2))
    if not squares.sum():
        return None
    each = (squares + squares.sum() / freedom.sum()) / (freedom + 1)
    deviation, width = math.sqrt(each.mean()), wanted.shape[-1]
    measured = _carried(wanted.reshape(-1, width)[:_ROWS], deviation, step)
    every = np.concatenate([measured, _carried(others[:: len(others) // _ROWS + 1], deviation, step)])
    (signal, noise), count = every.mean(0), len(powers)
    expected, prior = measured[:, 1].mean() * count, _TRUST * noise
    likely = noise / signal * (powers[:, 1].sum() / near.shape[1] + prior) / (expected + prior)
    tie = _carried(np.zeros((64, 2)), deviation, step)[:, 1].mean()
    spread = math.hypot(every[:, 1].std() / noise / math.sqrt(len(every)), 1 / math.sqrt(2 * count))
    margin = 1 + _STANDARD_ERRORS * spread + _UNSEEN * tie / noise / len(every) + _UNSEEN_RANGE / calibrated
    return Estimate(likely, likely * margin, each)


def is_clearly_better(first: Estimate, second: Estimate) -> bool:
    """Beyond the noise of sampling, by a paired test on the logarithms of each sample's error."""
    ratio = 10 * math.log10((second.likely + 1e-30) / (first.likely + 1e-30))
    gains = 10 * np.log10((second.each + 1e-30) / (first.each + 1e-30))
    count = len(gains)
    error = float(gains.std()) / math.sqrt(max(count - 1, 1))
    return ratio > _LEAST_WIN_DB + (1.3 + 2 / max(count - 1, 1)) * error  # Student's t, about, at one in ten


def _carried(logits: Array, deviation: float, step: float) -> Array:
    """[rows, 2]: the power of each row's probabilities, and that of their error."""
    ordered = -np.sort(-logits.astype(np.float64), axis=-1)
    ordered -= ordered[:, :1]
    near, rest = ordered[:, :_LEADING], np.exp(ordered[:, _LEADING:])
    noisy = np.exp(near + (deviation * np.random.default_rng(0).normal(size=(_DRAWS, *near.shape))).clip(-30, 30))
    total = np.exp(near).sum(-1, keepdims=True) + rest.sum(-1, keepdims=True)
    exact, small = np.exp(near) / total, rest / total
    found = noisy / (noisy.sum(-1, keepdims=True) + rest.sum(-1, keepdims=True))
    error = np.square(_on_grid(found, step) - exact).sum(-1).mean(0)
    error += np.square(_on_grid(small, step) - small).sum(-1) + np.square(small * deviation).sum(-1)
    return np.stack([np.square(exact).sum(-1) + np.square(small).sum(-1), error + 1e-30], axis=1)


def _on_grid(probabilities: Array, step: float) -> Array:
    return np.minimum(np.rint(probabilities / step) * step, 1 - step) if step else probabilities
