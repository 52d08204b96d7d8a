"""The operands of the .tflite operators that keep state inside: both LSTMs and SVDF."""

from calibrate.rules.rule import SILENT, Limit
from qtools.graph import Activation, Op

# An LSTM's inputs. The tuples follow the gates: input, forget, cell, output.
INPUT_WEIGHTS, RECURRENT_WEIGHTS, PEEPHOLES = (1, 2, 3, 4), (5, 6, 7, 8), (9, 10, None, 11)
BIASES, NORMS = (12, 13, 14, 15), (20, 21, 22, 23)
PROJECTION, PROJECTION_BIAS, HIDDEN_STATE, CELL_STATE = 16, 17, 18, 19
# An SVDF's.
FEATURE_WEIGHTS, TIME_WEIGHTS, SVDF_BIAS, SVDF_STATE = 1, 2, 3, 4

# Values that no tensor of the float model shows.
GATE_PARTS = ("input_gate", "forget_gate", "cell_gate", "output_gate")
PARTS = (*GATE_PARTS, "hidden", "state", "output")


def part_name(op: Op, part: str) -> str:
    """The key of an inner value's range."""
    return f"{op.outputs[0].name}/inner/{part}"


def has_layer_norm(op: Op) -> bool:
    return op.optional_input(NORMS[1]) is not None


def _weights_vary(op: Op) -> bool:
    states = (SVDF_STATE,) if op.kind == "SVDF" else (HIDDEN_STATE, CELL_STATE)
    return len(op.inputs) <= max(states) or not all(
        tensor.dtype == "float32" and (tensor.is_variable if index in states else tensor.is_constant)
        for index, tensor in enumerate(op.inputs)
        if index and tensor
    )


def _has_extras(op: Op) -> bool:
    extras = (PEEPHOLES[1], PROJECTION, NORMS[1])
    return not op.optional_input(INPUT_WEIGHTS[0]) or any(op.optional_input(index) for index in extras)


def _drops_peepholes(op: Op) -> bool:
    """LiteRT applies as many peephole weights as there are outputs, and silently leaves out the other cells'."""
    peephole = op.optional_input(PEEPHOLES[1])
    return peephole is not None and peephole.size != op.outputs[0].shape[-1]


_PLAIN_OPERANDS = Limit("constant float32 weights and a variable state", _weights_vary)
LSTM_LIMITS = (
    _PLAIN_OPERANDS,
    Limit("the TANH activation", lambda op: op.activation != Activation.TANH, effect=SILENT),
    Limit("full recurrent matrices", lambda op: bool(op.options.get("diagonal_recurrent_tensors"))),
    Limit("as many outputs as cells when there are peepholes", _drops_peepholes),
)
PLAIN_LSTM = Limit("an input gate, and no peephole, projection or layer norm", _has_extras)
SVDF_LIMITS = (_PLAIN_OPERANDS, Limit("the RELU activation", lambda op: op.activation != Activation.RELU))
