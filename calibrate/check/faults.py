"""What a lint rule yields."""

from collections.abc import Iterator
from dataclasses import dataclass

NOTE = "note"  # not a fault: it takes unusual data or kernels to matter, or costs speed alone
CALIBRATE_AGAIN = "Quantize the float model with `qtools calibrate`."


@dataclass(frozen=True)
class Fault:
    rule: str
    problem: str
    fix: str
    litert: str | None  # what happens there; None where nothing does
    micro: str | None  # on TFLite Micro, and so beside an Ethos-U


def on_target(rule: str, problem: str, fix: str, effect: str | None) -> Fault:
    """Where the target's own row has told the effect."""
    return Fault(rule, problem, fix, effect, effect)


Faults = Iterator[Fault]
