"""LiteRT with XNNPACK, on phones and computers."""

from dataclasses import replace

from calibrate.rules.rule import Table
from calibrate.rules.tflite import RULES, UNUSABLE
from calibrate.targets.releases import oldest_litert
from calibrate.targets.target import Target
from qtools.graph import Model

_FOR_XNNPACK = {"BATCH_MATMUL": replace(RULES["BATCH_MATMUL"], fast_if_symmetric=(1,))}
TABLE = Table("LiteRT", f"{__name__}:TABLE", RULES | _FOR_XNNPACK, UNUSABLE)


class LiteRt(Target):
    name, table = "litert", TABLE

    def oldest_runtime(self, model: Model) -> str | None:
        return oldest_litert(model)
