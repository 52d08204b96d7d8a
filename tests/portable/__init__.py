"""Make this Python lack what Windows lacks. Any Python with `site/` on its search path does so as it starts."""

import mmap
import os
import signal
import tempfile

ABSENT = {
    os: "fork forkpty register_at_fork memfd_create pread pwrite preadv pwritev readv writev O_TMPFILE mkfifo "
    "sched_getaffinity sched_setaffinity killpg setsid openpty wait4 pidfd_open posix_fadvise posix_fallocate",
    signal: "setitimer alarm pthread_sigmask SIGALRM SIGTSTP",
    mmap: "MAP_SHARED MAP_PRIVATE PROT_READ",
}


def remove_unportable_calls():
    # These choose their calls by the system's name, not by what it has.
    import asyncio  # noqa: F401
    import concurrent.futures.thread  # noqa: F401

    tempfile._O_TMPFILE_WORKS = False  # it looked when it was imported
    for module, names in ABSENT.items():
        for name in names.split():
            vars(module).pop(name, None)
