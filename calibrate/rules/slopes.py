"""Derivatives of elementwise operators: from the inputs and the output, the output's slope along each input."""

from collections.abc import Sequence

import numpy as np

from qtools.dtypes import Array

Slopes = Sequence[Array | float]


def product(inputs: Sequence[Array], output: Array) -> Slopes:
    return inputs[1], inputs[0]


def logistic(inputs: Sequence[Array], output: Array) -> Slopes:
    return [output * (1 - output)]


def tanh(inputs: Sequence[Array], output: Array) -> Slopes:
    return [1 - output * output]


def hard_swish(inputs: Sequence[Array], output: Array) -> Slopes:
    return [np.where(np.abs(inputs[0]) < 3, inputs[0] / 3 + 0.5, inputs[0] > 0)]


def rectifier(inputs: Sequence[Array], output: Array) -> Slopes:
    """The chord through zero: exact for the leaky ones, and near enough for the smooth ones."""
    return [np.divide(output, inputs[0], out=np.zeros_like(output), where=inputs[0] != 0), 0.0]
