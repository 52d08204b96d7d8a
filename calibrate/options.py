"""The choices that a calibration run is given, checked once."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING

from qtools.errors import InputError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from calibrate.data import DataSource
    from qtools.files import PathLike

STEPS = ("outliers", "clipping", "pooling", "duplication", "equalization", "rounding", "correction")
STEPS_BY_EFFORT = {"fast": (), "default": STEPS, "max": STEPS}
CHOICES: dict[str, tuple[str, ...]] = {
    "effort": tuple(STEPS_BY_EFFORT),
    "method": ("minmax", "percentile", "sample-percentile", "moving-average", "mse", "kl"),
    "activations": ("int8", "int16", "uint8"),
    "weights": ("int8", "int4"),
    "io": ("float32", "int8", "uint8", "int16"),
    "target": ("litert", "tflm", "ethos-u"),
    "skip": STEPS,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `calibrate`. Each is also a flag of the command; docs/commands.md describes them."""

    effort: str = "default"
    method: str | None = None
    percentiles: tuple[float, float] | None = None
    skip: Collection[str] = ()
    activations: str = "int8"
    weights: str = "int8"
    per_tensor: bool = False
    io: str | None = None
    target: str = "litert"
    strict: bool = False
    recipe: PathLike | None = None
    min_sqnr: float | None = None
    max_drop: float | None = None
    eval_data: DataSource | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    feedback: Mapping[str, str] = field(default_factory=dict)
    split_outputs: bool = False
    samples: int | None = None
    mean: Sequence[float] | float | None = None
    std: Sequence[float] | float | None = None
    columns: str | Sequence[str | int] | None = None
    resize: str | None = None
    bgr: bool = False
    class_names: PathLike | Sequence[str] | None = None
    statistics: PathLike | None = None
    save_statistics: PathLike | None = None
    record_only: bool = False
    jobs: int | None = None
    executor: Executor | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            given = getattr(self, name)
            for value in given if name == "skip" and not isinstance(given, str) else [given]:
                if value not in allowed and (value, name) not in ((None, "method"), (None, "io")):
                    raise InputError(f"{name} cannot be {value!r}. Choose from: {', '.join(allowed)}.")
        for name in ("samples", "jobs"):
            if (count := getattr(self, name)) is not None and not (isinstance(count, Integral) and int(count) >= 1):
                raise InputError(f"--{name} is {count!r}. Give a whole number, 1 or more.")
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise InputError(f"--min-sqnr is {self.min_sqnr}. Give a number of decibels, such as 30.")
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise InputError(f"--max-drop is {self.max_drop}. Give points of accuracy from 0 to 100, such as 0.5.")
        if (ends := self.percentiles) and not (len(ends) == 2 and 0 <= ends[0] < ends[1] <= 100):
            raise InputError("--percentiles takes a low and a high value from 0 to 100, such as: 1 99.")
        if self.percentiles and "percentile" not in (self.method or ""):
            raise InputError("--percentiles needs --method percentile or --method sample-percentile.")
        if self.io == "int16" and self.activations != "int16":
            raise InputError("--io int16 needs --activations int16.")
        if self.record_only and self.has_goal:
            raise InputError("--record-only quantizes nothing, so it cannot meet a goal. Leave out one of the two.")
        if self.record_only and self.save_statistics:
            raise InputError("--record-only skips the repairs that saved statistics need. Make them in two runs.")
        if self.statistics and (self.save_statistics or self.record_only or self.input_shapes or self.split_outputs):
            raise InputError(
                "--statistics cannot go with --save-statistics, --record-only, --input-shape or --split-outputs, "
                "which change what is measured. Give DATA in its place."
            )
        if self.max_drop is not None and self.eval_data is None:
            raise InputError("--max-drop needs labelled data. Add --eval DATA, with an array named 'labels'.")

    @property
    def steps(self) -> frozenset[str]:
        skipped = {self.skip} if isinstance(self.skip, str) else set(self.skip)
        return frozenset(() if self.record_only else STEPS_BY_EFFORT[self.effort]) - skipped

    @property
    def has_goal(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None

    @property
    def io_type(self) -> str:
        return self.io or ("float32" if self.target == "litert" else self.activations)
