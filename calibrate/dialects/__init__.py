"""What differs between model formats before and after the shared calibrator: one module a format."""

import importlib
from typing import Protocol, cast

from calibrate.context import Job
from calibrate.options import Options
from qtools.graph import Model


class Dialect(Protocol):
    def check_options(self, options: Options) -> None:
        """Refuse what makes no sense for the format."""

    def reshape_interface(self, model: Model, job: Job) -> None:
        """The changes to inputs and outputs that the user asked for, in place."""

    def to_float(self, model: Model) -> list[str]:
        """Make a model as it was read into a plain float one, in place. Returns a note on each change."""

    def repair(self, model: Model, job: Job) -> None:
        """Rewrite it, in place, into a model that computes the same and quantizes well."""

    def export(self, quantized: Model, options: Options) -> Model:
        """The model to write."""


def dialect_of(model: Model) -> Dialect:
    return cast(Dialect, importlib.import_module(f"calibrate.dialects.{model.format}"))
