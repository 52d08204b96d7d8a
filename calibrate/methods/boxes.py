"""Pair two lists of detections by their boxes. Their order says little, since near-equal scores swap places."""

import numpy as np

from qtools.dtypes import Array

_SAME_BOX = 0.5  # intersection over union


def match_rows(wanted: Array, got: Array) -> tuple[Array, int, int]:
    """`got` in the order of `wanted`, how many detections agree, and how many the longer list has.

    A row is four numbers for a box, followed by anything else; a box of no area is padding. A detection that the
    other list lacks counts as an error of its score, down to where that list ends or to what it gives that box.
    """
    is_whole = (np.vstack([wanted, got]) % 1 == 0).all(0)
    classes = [column for column in range(4, wanted.shape[1]) if is_whole[column]]
    scores = [column for column in range(4, wanted.shape[1]) if not is_whole[column]]
    corners = _corners(np.vstack([wanted[:, :4], got[:, :4]]))
    ours, theirs = corners[: len(wanted)], corners[len(wanted) :]
    overlap, is_real = _overlap(ours, theirs), _area(ours) > 0
    same_class = (wanted[:, None, classes] == got[None, :, classes]).all(2)
    aligned, is_free = wanted.copy(), np.ones(len(got), bool)
    lost = []
    for row in np.flatnonzero(is_real):
        fits = overlap[row] * same_class[row] * is_free
        if fits.max(initial=0) >= _SAME_BOX:
            aligned[row], is_free[fits.argmax()] = got[fits.argmax()], False
        else:
            lost.append(row)
    for row in lost:
        fits = overlap[row] * is_free
        if not scores:
            aligned[row] = 0
        elif fits.max(initial=0) >= _SAME_BOX:
            aligned[row, scores] = got[fits.argmax(), scores]
        else:
            cut_off = got[:, scores].min(0) if len(got) >= len(wanted) else 0
            aligned[row, scores] = np.minimum(wanted[row, scores], cut_off)
    count = int(is_real.sum())
    return aligned, count - len(lost), max(count, int((_area(theirs) > 0).sum()))


def _corners(boxes: Array) -> Array:
    """Boxes are two corners, unless the second would come first: then they are a centre and a size."""
    if (boxes[:, 2:] >= boxes[:, :2]).all():
        return boxes
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _area(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1))


def _overlap(first: Array, second: Array) -> Array:
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    shared = _area(np.concatenate([low, high], -1))
    return np.asarray(shared / np.maximum(_area(first)[:, None] + _area(second) - shared, 1e-30))
