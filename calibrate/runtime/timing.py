"""How long a run took, and which operators missed the fast kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Timing:
    seconds: float | None  # of the processor, on one thread; None where the run was not typical
    left_by_delegate: Mapping[str, int] = field(default_factory=dict)  # by kind of operator


def describe_latency(speed: Mapping[str, Any] | None) -> list[str]:
    lines = []
    if speed and speed["ms"]:
        lines.append(
            f"Latency on one thread of this machine: {speed['ms']:.3g} ms, "
            f"{speed['ms'] / speed['float_ms']:.2f} of the float model's {speed['float_ms']:.3g} ms."
        )
    if speed and (left := speed["left_by_delegate"]):
        lines.append(f"Not on XNNPACK: {', '.join(f'{count} {kind}' for kind, count in left.items())}.")
    return lines
