"""Circle is calibrated as the .tflite model that it nearly is, and turned back at the end."""

from dataclasses import replace

from calibrate.dialects import tflite
from calibrate.dialects.tflite import FOR_FLOAT_ACTIVATIONS, LOWERINGS, REPAIRS, reshape_interface
from calibrate.dialects.unsigned import to_unsigned
from calibrate.options import Options
from calibrate.rules.tflite import FUSING
from calibrate.runtime.circle.norms import decompose_norms
from calibrate.runtime.signs import flip
from calibrate.targets.releases import METADATA_NAME
from qtools.errors import InputError
from qtools.formats.tflite import SCHEMA
from qtools.graph import Activation, Graph, Model, Op
from qtools.graph.edit import name_uniquely
from qtools.graph.splice import reader_counts, replace_ops

__all__ = ["FOR_FLOAT_ACTIVATIONS", "LOWERINGS", "REPAIRS", "check_options", "export", "reshape_interface", "to_float"]

_TAKE_AN_ACTIVATION = FUSING - {"TRANSPOSE_CONV"}
_COMMUTE_WITH_A_CLAMP = ("TRANSPOSE", "RESHAPE", "MAX_POOL_2D")


def check_options(options: Options) -> None:
    if options.target != "litert":
        raise InputError(f"--target {options.target} runs .tflite models, and this one is Circle. Leave the flag out.")
    if options.has_float_activations:
        raise InputError(f"--activations {options.activations} is for .tflite and ONNX models. Leave the flag out.")
    if options.activations == "uint8" and options.weights != "int8":
        raise InputError(f"--activations uint8 has 8-bit weights. Leave out --weights {options.weights}.")


def to_float(model: Model, *, for_integers: bool = True) -> list[str]:
    if any(graph.extra.get("dataFormat") for graph in model.graphs):
        raise InputError("The model is channels first, which qtools cannot run. Convert it to NHWC with circle2circle.")
    notes = decompose_norms(model)
    if additions := sorted({op.kind for op in model.ops()} - SCHEMA.values("BuiltinOperator").keys()):
        raise InputError(
            f"The model uses {', '.join(additions)}, which only ONE can run. Export it from plain operators instead, "
            "or cut out the rest with `qtools extract`."
        )
    model.format = "tflite"
    name_uniquely(model)
    notes += tflite.to_float(model)
    for graph in model.graphs:
        _fuse_activations(graph)
    return notes


def export(quantized: Model, options: Options) -> Model:
    model = tflite.export(quantized, options)
    model = to_unsigned(model) if options.activations == "uint8" else model.copy()
    for graph in model.graphs:
        replace_ops(graph, {op: _by_way_of_uint8(op) for op in graph.ops if _rounds_to_int8(op)})
    name_uniquely(model)
    metadata = [entry for entry in model.metadata if entry[0] != METADATA_NAME]  # it speaks of TensorFlow Lite
    return replace(model, format="circle", metadata=metadata)


def _fuse_activations(graph: Graph) -> None:
    """tico leaves them as operators of their own, for which onert has no integer kernel."""
    producers, readers = graph.producers(), reader_counts(graph)

    def sole_source(op: Op) -> Op | None:
        return producers.get(op.input(0)) if readers[op.input(0)] == 1 else None

    fused: dict[Op, list[Op]] = {}
    for op in (op for op in graph.ops if op.kind in ("RELU", "RELU6", "RELU_N1_TO_1")):
        last = layer = sole_source(op)
        while layer and layer.kind in _COMMUTE_WITH_A_CLAMP and not layer.activation:
            layer = sole_source(layer)
        if last and layer and layer.kind in _TAKE_AN_ACTIVATION and not layer.activation:
            last.outputs, layer.options["fused_activation_function"] = op.outputs, Activation[op.kind]
            fused[op] = []
    replace_ops(graph, fused)


def _rounds_to_int8(op: Op) -> bool:
    return op.kind == "QUANTIZE" and (op.input(0).dtype, op.outputs[0].dtype) == ("float32", "int8")


def _by_way_of_uint8(op: Op) -> list[Op]:
    """Asked for int8, onert 0.1 silently clamps to uint8's range. Its step from uint8 to int8 is exact."""
    unsigned = op.outputs[0].like(f"{op.input(0).name}/uint8")
    flip([unsigned])
    return [replace(op, outputs=[unsigned]), replace(op, inputs=[unsigned])]
