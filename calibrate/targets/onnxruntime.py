"""ONNX Runtime's CPU kernels: the one target for .onnx models."""

from calibrate.rules.onnx import TABLE
from calibrate.targets.target import Target


class OnnxRuntime(Target):
    name, table = "onnxruntime", TABLE
