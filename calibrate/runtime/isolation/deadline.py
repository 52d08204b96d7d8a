"""End a child whose model runs too long. A runtime may hang with the GIL held, so no Python code can do it."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class _Timer:
    """A process has one, set for the oldest run under way."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.lock = seconds, threading.Lock()
        self.deadlines: dict[object, float] = {}

    def start(self, run: object) -> None:
        with self.lock:
            self.deadlines[run] = time.monotonic() + self.seconds
            self._set()

    def stop(self, run: object) -> None:
        with self.lock:
            del self.deadlines[run]
            self._set()

    def _set(self) -> None:
        left = max(min(self.deadlines.values()) - time.monotonic(), 1e-3) if self.deadlines else 0
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_REAL, left)
        elif left:
            faulthandler.dump_traceback_later(left, exit=True, file=_log)  # starts a thread, so it costs more
        else:
            faulthandler.cancel_dump_traceback_later()


_timer: _Timer | None = None
_log = -1  # a copy of the standard error, which a session may redirect while it runs


def enforce(seconds: float) -> None:
    """From now on `time_limit` ends this process."""
    global _timer, _log
    _timer = _Timer(seconds)
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # the timer would run on through a Ctrl-Z
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    elif _log < 0:
        _log = os.dup(2)


@contextmanager
def time_limit() -> Iterator[None]:
    """Around one run of a model. It holds in a `Child` only."""
    if (timer := _timer) is None:
        yield
        return
    timer.start(run := object())
    try:
        yield
    finally:
        timer.stop(run)


def ran_out_of_time(status: int, log: Sequence[str]) -> bool:
    if status == 1:
        return any(line.startswith("Timeout (") for line in log)  # faulthandler's mark
    return hasattr(signal, "SIGALRM") and status == -signal.SIGALRM
