"""The user's choices of how data is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from qtools.errors import InputError

RESIZINGS = ("stretch", "crop", "letterbox")
Columns = str | Sequence[str | int] | None


@dataclass(frozen=True)
class Settings:
    columns: Columns = None
    resize: str | None = None
    bgr: bool = False
    evaluating: bool = False  # of several splits, take the test set
    in_order: bool = False  # the model carries state, so samples must stay neighbours

    def __post_init__(self) -> None:
        if self.resize not in (None, *RESIZINGS):
            raise InputError(f"resize cannot be {self.resize!r}. Choose from: {', '.join(RESIZINGS)}.")
