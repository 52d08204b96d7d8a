"""A child that is a copy of this process. Only for a single-threaded process on Linux."""

import ctypes
import os
import signal
from contextlib import suppress
from typing import IO

from calibrate.runtime.isolation.serving import Job, serve

_PR_SET_PDEATHSIG = 1


class Fork:
    def __init__(self, job: Job, seconds: float) -> None:
        self.log: IO[bytes] = os.fdopen(os.memfd_create("log"), "w+b")
        self.has_ended = False
        parent, prctl = os.getpid(), ctypes.CDLL(None).prctl
        reader, writer = os.pipe()
        self.results: IO[bytes] = os.fdopen(reader, "rb")
        with os.fdopen(writer, "wb") as theirs:
            self.pid = os.fork()
            if self.pid:
                return
            try:
                prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
                self.results.close()
                os.dup2(self.log.fileno(), 2)
                if os.getppid() == parent:  # or it died before we could ask to die with it
                    serve(job, seconds, theirs)
            finally:
                os._exit(0)

    def wait(self) -> int:
        """The exit status; 0 if the caller ignores SIGCHLD, or has taken the status itself."""
        self.has_ended = True
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            return 0

    def close(self) -> None:
        if not self.has_ended:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.wait()
        self.results.close()
        self.log.close()
