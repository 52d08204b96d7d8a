"""Carry a gradient from a float graph's outputs back to every activation.

Layers and elementwise operators are exact. Of one that pools or moves values, only the channels are followed. Any
other hands on noise of the same relative strength.
"""

from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np

from calibrate.rules.layer import Layer
from calibrate.rules.rule import FLOAT, Scales, Table
from qtools.dtypes import EVERYTHING, Array
from qtools.graph import Graph, Op, Tensor

Values = Mapping[Tensor, Array]


def backpropagate(
    graph: Graph, table: Table, values: Values, seeds: Values, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Array]]:
    """Each tensor with its gradient, last first. That is zero where a clamp holds the value, which is then exact."""
    pending = dict(seeds)
    for op in reversed(graph.ops):
        for output in (tensor for tensor in op.outputs if tensor in pending):
            gradient, rule = pending.pop(output), table.get(op)
            if rule and (limits := rule.output_limits(op)) != EVERYTHING:
                gradient = gradient * ((values[output] > limits[0]) & (values[output] < limits[1]))
            yield output, gradient
            for tensor, part in _to_inputs(op, output, table, values, gradient, rng):
                pending[tensor] = pending[tensor] + part if tensor in pending else part
    yield from pending.items()


def is_followed(op: Op, table: Table) -> bool:
    rule = table.get(op)
    return bool(rule and (table.layer(op) or rule.slopes or rule.reshapes or rule.adds or rule.channels(op)))


def _to_inputs(
    op: Op, output: Tensor, table: Table, values: Values, gradient: Array, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Array]]:
    rule, layer = table.get(op), table.layer(op)
    links = rule.channels(op) if rule else None
    slopes = None
    if rule and rule.slopes:
        operands = [t.values if t.is_constant else values.get(t, np.zeros(())) for t in op.operands]
        slopes = rule.slopes(operands, values[output])
    for index, tensor in enumerate(op.inputs):
        if tensor is None or tensor.dtype != FLOAT or tensor not in values:
            continue
        shape = values[tensor].shape
        if layer and index == layer.data:
            part = _through_layer(layer, op.input(layer.weights).values, shape, gradient)
        elif slopes is not None:
            part = _summed_to(shape, gradient * slopes[index])
        elif rule and (rule.adds or rule.clamps):
            part = _summed_to(shape, gradient)
        elif rule and rule.reshapes:
            part = gradient.reshape(shape)
        elif rule and links and index in links:
            part = _along_links(table, *links[index], shape, gradient, rule.scales is Scales.SELECTED)
        else:
            power = np.square(gradient).sum() * values[output].var() / (values[tensor].var() + 1e-30)
            part = rng.standard_normal(shape, np.float32) * np.sqrt(power / values[tensor].size)
        yield tensor, part


def _summed_to(shape: tuple[int, ...], gradient: Array) -> Array:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)


def _through_layer(layer: Layer, weights: Array, shape: tuple[int, ...], gradient: Array) -> Array:
    matrix = layer.matrix(weights)
    groups, outputs, _ = matrix.shape
    if layer.window is None:
        return np.reshape(layer.rows(gradient, outputs) @ matrix[0], shape)
    gradient, kernel = np.moveaxis(gradient, layer.channel_axis, -1), layer.kernel(weights.shape)
    grid = np.delete(shape, layer.channel_axis)
    result = np.zeros((*grid, layer.input_channels(weights.shape)), np.float32)
    by_tap = matrix.reshape(groups, outputs, -1, result.shape[-1] // groups).transpose(2, 0, 1, 3).copy()
    spans = [
        map(_span, layer.window.taps(axis, np.arange(size), kernel[axis], grid[axis + 1], size).T)
        for axis, size in enumerate(gradient.shape[1:-1])
    ]
    for tap, pairs in zip(by_tap, product(*spans), strict=True):
        source, target = zip(*pairs, strict=True)
        part, into = gradient[:, *source], result[:, *target]
        if tap.size == groups:
            into += part * tap.ravel()
        else:
            into += (part.reshape(-1, groups, outputs).swapaxes(0, 1) @ tap).swapaxes(0, 1).reshape(into.shape)
    return np.moveaxis(result, -1, layer.channel_axis)


def _span(inputs: Array) -> tuple[slice, ...]:
    """The outputs for which one tap reads no padding, and the inputs that it reads. Both are evenly spaced."""
    outputs = np.flatnonzero(inputs >= 0)
    return tuple(
        slice(own[0], own[-1] + 1, own[1] - own[0] if len(own) > 1 else 1) if len(own) else slice(0)
        for own in (outputs, inputs[outputs])
    )


def _along_links(
    table: Table, inner: Array, outer: Array, shape: tuple[int, ...], gradient: Array, picks: bool
) -> Array:
    """Positions are matched by their place in the grid. An average spreads the gradient, and a pick keeps its power."""
    axis = table.channel_axis(len(shape))
    source, grid = np.moveaxis(gradient, table.channel_axis(gradient.ndim), -1), np.delete(shape, axis)
    if source.ndim != len(shape):
        source = source.reshape(*[1] * (len(shape) - 2), -1, source.shape[-1])
    ratio = np.prod(source.shape[:-1]) / np.prod(grid)
    by_channel = np.zeros((*source.shape[:-1], shape[axis]), np.float32)
    by_channel[..., inner] = source[..., outer] * (np.sqrt(ratio) if picks else ratio)
    nearest = (np.arange(size) * have // size for size, have in zip(grid, source.shape, strict=False))
    return np.moveaxis(by_channel[np.ix_(*nearest)], -1, axis)
