"""What the calibrator asks of the runtime that a result is made for."""

from dataclasses import dataclass
from typing import ClassVar

from calibrate.rules.rule import Table
from calibrate.runtime.arena import Arena
from calibrate.runtime.vela import Compiled
from calibrate.runtime.workers import Workers
from calibrate.targets.costs import Costs, costs_of
from qtools.graph import Model


@dataclass(frozen=True)
class Verification:
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    missing_tool: str | None = None  # how to install what would have verified it
    arena: Arena | None = None
    compiled: Compiled | None = None


@dataclass(frozen=True)
class Target:
    name: ClassVar[str]
    table: ClassVar[Table]
    is_micro: ClassVar[bool] = False  # it runs TFLite Micro: fixed shapes, and by default an integer interface
    has_npu: ClassVar[bool] = False
    avoids: ClassVar[frozenset[str]] = frozenset()  # operators that it runs, but more slowly than their equivalents
    per_channel_dense: ClassVar[bool] = True  # whether dense layers get a scale for each channel unless the user says

    npu: str | None = None
    max_arena: int | None = None

    @property
    def costs(self) -> Costs:
        return costs_of(self.name if self.is_micro else "litert")

    @property
    def runtime(self) -> str | None:
        """The `Runnable.runtime` that results are judged on; None is the format's own."""
        return None

    def verify(self, content: bytes, workers: Workers) -> Verification:
        """With the target's own tool, where running the model is not all. Raises a `QtoolsError` if that refuses it."""
        return Verification()

    def adapt(self, quantized: Model) -> None:
        """Last changes in place, which leave the numbers as they are."""

    def oldest_runtime(self, model: Model) -> str | None:
        """The oldest one that gives right results for the model, in words."""
        return None


def how_to_install(tool: str, extra: str) -> str:
    return f"To verify with {tool}, run in the qtools checkout: pip install '.[{extra}]'"
