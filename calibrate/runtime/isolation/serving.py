"""What a child does with its job, however it was started."""

import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import IO, Any

from calibrate.runtime import RuntimeFailure
from calibrate.runtime.isolation.deadline import enforce

Job = Callable[[], Iterable[Any]]


class Message(Enum):
    ITEM = auto()
    ERROR = auto()
    QUESTION = auto()
    END = auto()


def serve(job: Job, seconds: float, results: IO[bytes]) -> bool:
    """Send each item, or the error. Returns whether the job ran to its end."""
    # The parent hears Ctrl-C too, and ends us. But on Windows it hears nothing until its read of our pipe returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL if sys.platform == "win32" else signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    enforce(seconds)
    try:
        for item in job():
            send(results, Message.ITEM, item)
    except Exception as error:
        error.add_note(traceback.format_exc())
        fault = RuntimeFailure("a worker ran out of memory") if isinstance(error, MemoryError) else error
        with suppress(OSError):
            send(results, Message.ERROR, fault)
        return False
    return True


def send(results: IO[bytes], message: Message, item: object = None) -> None:
    pickle.dump((message, item), results, pickle.HIGHEST_PROTOCOL)
    results.flush()
