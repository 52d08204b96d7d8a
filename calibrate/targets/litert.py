"""LiteRT with XNNPACK, on phones and computers."""

from calibrate.rules.rule import Table
from calibrate.rules.tflite import RULES, UNUSABLE
from calibrate.targets.target import Target

TABLE = Table("LiteRT", f"{__name__}:TABLE", RULES, UNUSABLE)


class LiteRt(Target):
    name, table = "litert", TABLE
