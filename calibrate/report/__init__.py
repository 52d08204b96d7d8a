"""Compare a quantized model with its float original, and name the layer and the cause of any loss."""

from calibrate.report.advice import Finding
from calibrate.report.record import Report

__all__ = ["Finding", "Report"]
