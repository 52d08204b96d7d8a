"""What is right on the target's own current kernels, and wrong on a vendor's, an old release's or a framework's."""

from collections.abc import Iterator

from calibrate.check.faults import NOTE, Fault, Faults
from calibrate.check.site import Site, scales
from calibrate.rules.rule import INT8, INT16
from calibrate.targets.mediapipe import input_problems
from calibrate.targets.releases import is_per_channel_dense
from calibrate.targets.vendors import vendor_faults
from qtools.graph import Model, Tensor

VENDOR_KERNEL = "vendor-kernel"

_ONE_SCALE = "Give dense layers one scale: `qtools calibrate --dense-scales per-tensor`."
_PER_CHANNEL_ON_MICRO = {
    INT8: "That is silently wrong on Xtensa's kernels, on esp-tflite-micro up to 1.3.3 and on TFLite Micro of April "
    "2024, which later refused it until October 2024.",
    INT16: "In 16x8, CMSIS-NN refuses that, and it is silently wrong on esp-tflite-micro 1.3.8 and on Xtensa.",
}
_PER_CHANNEL_ON_LITERT = {
    INT8: "That is silently wrong on TensorFlow Lite before 2.10, and NNAPI and Hexagon refuse it.",
    INT16: "In 16x8 that is silently wrong on most releases before LiteRT 1.2.",
}


def portability_faults(site: Site) -> Faults:
    op, precision = site.op, site.precision
    if precision not in (INT8, INT16):
        return
    for row in () if site.target.has_npu else vendor_faults(op):
        yield Fault(VENDOR_KERNEL, row.problem, row.fix, None, NOTE)
    if not (site.rule and site.rule.layer):
        return
    weights = op.input(site.rule.layer(op).weights)
    if is_per_channel_dense(op):
        start = "Its weights have a scale for each channel."
        if not site.target.has_npu:  # which takes them
            yield Fault(VENDOR_KERNEL, f"{start} {_PER_CHANNEL_ON_MICRO[precision]}", _ONE_SCALE, None, NOTE)
        yield Fault("old-runtime", f"{start} {_PER_CHANNEL_ON_LITERT[precision]}", _ONE_SCALE, NOTE, None)
    if weights.dtype == "int4" and weights.is_quantized:
        if precision == INT16:
            problem = "Releases before LiteRT 1.2 refuse int4 weights in 16x8, or are silently wrong."
        elif is_per_channel_dense(op):
            problem = "Releases before LiteRT 1.2 refuse its int4 weights."
        else:
            problem = "Releases before TensorFlow Lite 2.13 refuse its int4 weights."
        yield Fault("old-runtime", problem, "For those, quantize the weights to int8.", NOTE, None)


def mediapipe_faults(model: Model) -> Iterator[tuple[Tensor, Fault]]:
    for tensor, problem, fix in input_problems(model):
        yield tensor, Fault("mediapipe", problem, fix, NOTE, None)


def onnx_caution(model: Model) -> str:
    """The one thing that is known of other runtimes for a format that the linter does not cover."""
    weights = [tensor for tensor in model.tensors() if tensor.is_constant and tensor.is_quantized]
    return (
        " Beware that it has uint8 weights with a scale for each channel: OpenVINO runs such layers in float, and "
        "ONNX Runtime's QNN and XNNPACK providers refuse them."
    ) * any(tensor.dtype == "uint8" and len(scales(tensor)) > 1 for tensor in weights)
