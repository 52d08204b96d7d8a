"""The calibrator's own operators are .tflite's, so nothing needs translating."""

from calibrate.options import Options
from calibrate.prepare import FOR_FLOAT_ACTIVATIONS, LOWERINGS, REPAIRS, reshape_interface, to_float
from calibrate.prepare.loops.state import write_resets
from calibrate.targets import TARGETS
from calibrate.targets.releases import with_runtime_version
from qtools.errors import InputError
from qtools.graph import Model

__all__ = ["FOR_FLOAT_ACTIVATIONS", "LOWERINGS", "REPAIRS", "check_options", "export", "reshape_interface", "to_float"]


def check_options(options: Options) -> None:
    if options.activations == "uint8":
        raise InputError(
            "--activations uint8 is for Circle and ONNX models. For uint8 inputs and outputs, use --io uint8."
        )
    if options.block and options.weights != "int4":
        raise InputError(f"--block {options.block} needs --weights int4: LiteRT has no other kernel for blocks.")


def export(quantized: Model, options: Options) -> Model:
    write_resets(quantized)
    TARGETS[options.target].adapt(quantized)
    return with_runtime_version(quantized)
