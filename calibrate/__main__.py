"""The `qtools` process. These settings suit a command, and are not for a library to make."""

import gc
import io
import os
import sys

from calibrate.cli.main import main


def run() -> None:
    # Work is spread over processes. BLAS threads would only spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # pandas loads Arrow if it is there, and a process with that idle thread would not fork its workers.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected output cannot encode every tensor's name
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(50_000)  # imports and model records make many objects and little garbage
    status = main()
    gc.freeze()  # spares the last collection at exit
    sys.exit(status)


if __name__ == "__main__":
    run()
