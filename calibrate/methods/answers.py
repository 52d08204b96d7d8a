"""The class that a classifier's scores stand for."""

import numpy as np

from qtools.dtypes import Array

# A single score may be a probability or a logit. The float model's accuracy tells which.
THRESHOLDS = (0.5, 0.0)


def answers(scores: Array, threshold: float) -> Array:
    """For [rows, classes], or for [rows, 1] of two classes."""
    return np.asarray(scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold)


def compare_rows(wanted: Array, got: Array) -> Array | None:
    """For an output that is one vector for each sample: whether the top class is the same, and the cosine."""
    if (
        wanted.shape != got.shape
        or wanted.dtype.kind != "f"
        or not wanted.ndim
        or wanted.shape[-1] < 2
        or not wanted.size
    ):
        return None
    if wanted.ndim > 2 and wanted.size != wanted.shape[0] * wanted.shape[-1]:
        return None
    want, have = (
        np.nan_to_num(rows.reshape(-1, rows.shape[-1]).astype(np.float64), posinf=0, neginf=0) for rows in (wanted, got)
    )
    sizes = np.sqrt(np.square(want).sum(1) * np.square(have).sum(1))
    cosines = np.where(sizes > 0, (want * have).sum(1) / np.maximum(sizes, 1e-300), (want == have).all(1))
    return np.array([(want.argmax(1) == have.argmax(1)).mean(), cosines.mean()])
