"""Jobs that a fresh interpreter can import quickly."""

import ctypes
import faulthandler
import os
import sys
import threading
import time

from calibrate.runtime.isolation import time_limit

LOCK = threading.Lock()


def pid():
    print("a runtime's chatter", flush=True)
    yield os.getpid()


def pid_then_sleep():
    yield os.getpid()
    time.sleep(1000)


def echo(value):
    yield value


def abort():
    faulthandler.disable()
    os.write(2, b"last words\n")
    os.abort()


def fail():
    raise KeyError("mine")


def spin_with_the_gil():
    with time_limit():
        yield sum(range(10**15))


def sleep_with_the_gil():
    with time_limit():
        yield ctypes.PyDLL("kernel32").Sleep(10**6) if sys.platform == "win32" else ctypes.PyDLL(None).sleep(1000)


def slow_between_runs():
    with time_limit():
        pass
    time.sleep(0.4)
    yield "done"


def take_the_lock():
    yield LOCK.acquire(timeout=5)
    LOCK.release()


def standard_input():
    yield os.path.samestat(os.fstat(0), os.stat(os.devnull)), sys.stdin.read()  # noqa: PTH116
