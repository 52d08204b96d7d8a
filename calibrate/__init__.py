"""Quantize a float model, and find where accuracy is lost."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calibrate.bundled import example
    from calibrate.comparing import compare
    from calibrate.export import Exported, export_c
    from calibrate.pipeline import calibrate
    from calibrate.report import Finding, Report
    from calibrate.result import Result

__all__ = ["Exported", "Finding", "Report", "Result", "calibrate", "compare", "example", "export_c"]

# Imported on first use, so that the command starts quickly.
_HOMES = {
    "Finding": "report",
    "Report": "report",
    "compare": "comparing",
    "Result": "result",
    "calibrate": "pipeline",
    "example": "bundled",
    "Exported": "export",
    "export_c": "export",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
