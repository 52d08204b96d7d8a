"""Run a generator in a child process, so that a runtime's abort, segfault or endless loop becomes an error."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from calibrate.runtime import RuntimeCrash, RuntimeFailure
from qtools.errors import QtoolsError
from qtools.formats import release_mapped_pages

Job = Callable[[], Iterable[Any]]

# A fork starts in milliseconds and shares the model's memory. Other systems lack it, or their libraries break under it.
CAN_FORK = sys.platform == "linux"
SECONDS_FOR_ONE_RUN = 300.0

_TICK, _OUT_OF_TIME = 0.1, 124
_runs: set[object] = set()  # under way
_is_child = threading.Event()
_forking = threading.Lock()  # a child forked by another thread must not inherit this one's end of its pipe
if CAN_FORK:
    os.register_at_fork(after_in_child=lambda: globals().update(_forking=threading.Lock(), _runs=set()))


@contextlib.contextmanager
def time_limit(holds_gil: bool = False) -> Iterator[None]:
    """Around one run of a model. It holds in a `Child` only."""
    _runs.add(run := object())
    if by_signal := holds_gil and _is_child.is_set():  # the watching thread would never get its turn
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_ONE_RUN)
    try:
        yield
    finally:
        if by_signal:
            signal.setitimer(signal.ITIMER_PROF, 0)
        _runs.remove(run)


class Child:
    """A context manager whose `receive` returns each item that the job yields. The child never outlives it."""

    def __init__(self, job: Job) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.has_ended = False
        release_mapped_pages()
        try:
            self.log = os.fdopen(os.memfd_create("log"), "w+b") if CAN_FORK else tempfile.TemporaryFile()  # noqa: SIM115
            self.results = self._fork(job) if CAN_FORK else self._spawn(job)
        except OSError as error:
            raise QtoolsError(f"Cannot start a worker: {error.strerror}. Try again with --jobs 1.") from None

    def _fork(self, job: Job) -> IO[bytes]:
        parent = os.getpid()
        with _forking, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
            reader, writer = os.pipe()
            self.pid = os.fork()
            if self.pid:
                os.close(writer)
                return os.fdopen(reader, "rb")
            try:
                os.close(reader)
                os.dup2(self.log.fileno(), 2)
                _serve(job, os.fdopen(writer, "wb"), lambda: os.getppid() != parent)
            finally:
                os._exit(0)

    def _spawn(self, job: Job) -> IO[bytes]:
        message = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
        command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve_stdin()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self.log, env=environment)
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why it died
            self.process.stdin.write(message)
            self.process.stdin.flush()
        return self.process.stdout

    def receive(self) -> Any:
        try:
            succeeded, item = pickle.load(self.results)
        except (EOFError, pickle.UnpicklingError):
            raise RuntimeCrash(self._cause_of_death()) from None
        if not succeeded:
            raise item
        return item

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
        elif not self.has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._wait()
        self.results.close()
        self.log.close()

    def _wait(self) -> int:
        """The exit status; 0 if the caller ignores SIGCHLD, or has taken the status itself."""
        self.has_ended = True
        try:
            return self.process.wait() if self.process else os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            return 0

    def _cause_of_death(self) -> str:
        status = self._wait()
        if status == _OUT_OF_TIME or (status < 0 and status == -signal.SIGPROF):
            return f"one sample ran for over {SECONDS_FOR_ONE_RUN:g} seconds, so a loop in the model may never end"
        how = signal.strsignal(-status) if status < 0 else f"exit status {status or 'unknown'}"
        self.log.seek(0)
        said = [line for line in self.log.read().decode(errors="replace").splitlines() if not line.startswith("INFO")]
        hint = "; the machine may be out of memory" if status == -9 else ""
        return f"the runtime crashed ({how}{hint})" + (f" after saying: {said[-1][:300]}" if said else "")


def serve_stdin() -> None:
    """The child that is not a fork. Its input closes when the parent ends."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a runtime prints must not mix with the results
    job = pickle.load(sys.stdin.buffer)
    listener = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    listener.start()
    _serve(job, results, lambda: not listener.is_alive())
    os._exit(0)


def _serve(job: Job, results: IO[bytes], is_orphaned: Callable[[], bool]) -> None:
    def send(succeeded: bool, item: object) -> None:
        pickle.dump((succeeded, item), results, pickle.HIGHEST_PROTOCOL)
        results.flush()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _is_child.set()
    threading.Thread(target=_watch, args=(is_orphaned,), daemon=True).start()
    try:
        for item in job():
            send(True, item)
    except Exception as error:
        error.add_note(traceback.format_exc())
        with contextlib.suppress(OSError):
            send(False, RuntimeFailure("a worker ran out of memory") if isinstance(error, MemoryError) else error)


def _watch(is_orphaned: Callable[[], bool]) -> None:
    """Time is counted in ticks, so that none passes while the process is suspended."""
    ages: dict[object, float] = {}
    while not is_orphaned():
        time.sleep(_TICK)
        ages = {run: ages.get(run, 0) + _TICK for run in _runs.copy()}
        if max(ages.values(), default=0) > SECONDS_FOR_ONE_RUN:
            os._exit(_OUT_OF_TIME)
    os._exit(1)
