"""A float LSTM or SVDF in NumPy, which shows the values that the runtime keeps to itself."""

from collections.abc import Iterator

import numpy as np

from calibrate.rules.tflite import recurrent as at
from qtools.dtypes import Array, Range
from qtools.graph import Op

Parts = Iterator[tuple[str, Array]]


class Replay:
    """Starts from zero state, and carries it from one `run` to the next."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.constants: dict[int | None, Array] = {
            index: tensor.values for index, tensor in enumerate(op.inputs) if index and tensor and tensor.is_constant
        }
        self.state: Array = np.zeros(1, np.float32)
        self.output: Array | None = None

    def run(self, steps: Array) -> Iterator[tuple[str, Range]]:
        """The range of each of `recurrent.PARTS` at each step of [time, batch, features]."""
        for x in steps:
            with np.errstate(all="ignore"):
                parts = list(self._svdf(x) if self.op.kind == "SVDF" else self._lstm(x))
            yield from ((part, (float(values.min(initial=0)), float(values.max(initial=0)))) for part, values in parts)

    def _svdf(self, x: Array) -> Parts:
        time, features = self.constants[at.TIME_WEIGHTS], x @ self.constants[at.FEATURE_WEIGHTS].T
        earlier = np.broadcast_to(self.state, (len(x), *time.shape))[..., 1:]
        self.state = np.concatenate([earlier, features[..., None]], -1)
        sums = (self.state * time).reshape(len(x), len(time) // self.op.options["rank"], -1).sum(-1)
        yield "state", features
        yield "output", np.maximum(sums + self.constants.get(at.SVDF_BIAS, 0), 0)

    def _lstm(self, x: Array) -> Parts:
        constants, sums = self.constants, []

        def gate(number: int) -> Array:
            total = x @ constants[at.INPUT_WEIGHTS[number]].T
            sums.append((at.GATE_PARTS[number], total))  # the kernel saturates after each term
            if self.output is not None:
                total = total + self.output @ constants[at.RECURRENT_WEIGHTS[number]].T
                sums.append((at.GATE_PARTS[number], total))
            if at.PEEPHOLES[number] in constants:
                total = total + self.state * constants[at.PEEPHOLES[number]]
                sums.append((at.GATE_PARTS[number], total))
            if at.NORMS[number] in constants:
                spread = np.sqrt(total.var(-1, keepdims=True) + 1e-8)
                total = (total - total.mean(-1, keepdims=True)) / spread * constants[at.NORMS[number]]
            biased: Array = total + constants[at.BIASES[number]]
            return biased

        forget = _sigmoid(gate(1))
        admit = _sigmoid(gate(0)) if at.INPUT_WEIGHTS[0] in constants else 1 - forget
        self.state = _clip(forget * self.state + admit * np.tanh(gate(2)), self.op.options.get("cell_clip"))
        output = hidden = _sigmoid(gate(3)) * np.tanh(self.state)
        if at.PROJECTION in constants:
            projected = hidden @ constants[at.PROJECTION].T + constants.get(at.PROJECTION_BIAS, 0)
            output = _clip(projected, self.op.options.get("proj_clip"))
        self.output = output
        yield from sums if at.has_layer_norm(self.op) else []
        yield from (("state", self.state), ("hidden", hidden), ("output", output))


def _sigmoid(x: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(x / 2)
    return result


def _clip(values: Array, limit: float | None) -> Array:
    return np.clip(values, -limit, limit) if limit else values
