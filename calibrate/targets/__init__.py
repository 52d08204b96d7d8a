"""The runtimes that a result can be made for: one file each."""

from calibrate.targets.ethos_u import EthosU
from calibrate.targets.litert import LiteRt
from calibrate.targets.onnxruntime import OnnxRuntime
from calibrate.targets.target import Target
from calibrate.targets.tflm import Micro

__all__ = ["TARGETS", "Target", "target_for"]

TARGETS: dict[str, Target] = {target.name: target for target in (LiteRt(), Micro(), EthosU())}


def target_for(format: str, name: str = LiteRt.name) -> Target:
    return OnnxRuntime() if format == "onnx" else TARGETS[name]
