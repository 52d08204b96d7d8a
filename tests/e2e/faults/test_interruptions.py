"""Signals and full disks leave no partial file, no process, and any earlier output as it was."""

import os
import signal
import stat
from contextlib import suppress

import numpy as np
import pytest

from qtools.errors import InputError
from qtools.files import write_atomically
from tests.e2e.faults.support import EARLIER, contents, endless, linux_only, living, network, start, wait_until

pytestmark = linux_only
STATUS = {signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGKILL: -9}
HEARS_CTRL_C = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job is born deaf to it
NO_FORK = "from calibrate.runtime import isolation; isolation.CAN_FORK = False"


def file_limit(size):
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out.tflite").write_bytes(EARLIER)
    return tmp_path / "out.tflite"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "setup"),
    [*((number, "") for number in STATUS), (signal.SIGKILL, NO_FORK)],
    ids=lambda value: str(value)[:4],
)
def test_a_signal_during_the_work(tmp_path, output, number, setup):
    files, before = endless(tmp_path), contents(tmp_path)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = start(
        "calibrate", *files, "--effort=fast", "--jobs=2", "-o", output, before=HEARS_CTRL_C + setup, env=environment
    )
    wait_until(lambda: len(living(process.pid)) == 3)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # a terminal signals the whole group
    _, said = process.communicate()
    assert (process.returncode, "Traceback" in said) == (STATUS[number], False)
    wait_until(lambda: not living(process.pid))
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "setup"), [*((number, "") for number in STATUS), (signal.SIGTERM, "del os.O_TMPFILE")], ids=str
)
def test_a_signal_while_writing(tmp_path, output, number, setup):
    files, before = network(tmp_path), contents(tmp_path)
    strike = f"{HEARS_CTRL_C}os.fsync = lambda _: signal.raise_signal({number})\n{setup}"
    process = start("calibrate", *files, "--effort=fast", "-o", output, before=strike)
    process.communicate()
    assert process.returncode == STATUS[number]
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "room", "message"),
    [
        (network, 2000, "Cannot write"),
        (endless, 0, "Cannot write"),  # so it is noticed before the work
        (lambda folder: network(folder, save=np.savez_compressed), 2000, "temporary copy of the data"),
    ],
)
def test_a_full_disk(tmp_path, output, make, room, message):
    files, before = make(tmp_path), contents(tmp_path)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = start("calibrate", *files, "--effort=fast", "-o", output, before=file_limit(room), env=environment)
    _, said = process.communicate(timeout=60)
    assert (process.returncode, message in said, "Traceback" in said) == (2, True, False)
    assert contents(tmp_path) == before


def test_a_full_disk_under_the_standard_output(tmp_path):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = start("inspect", network(tmp_path)[0], stdout=full)
    _, said = process.communicate()
    assert (process.returncode, said.count("\n"), "No space left" in said) == (1, 1, True)


def test_a_read_only_folder_is_noticed_before_the_work(tmp_path, output):
    files, before = endless(tmp_path), contents(tmp_path)
    tmp_path.chmod(0o555)
    unprivileged = f"import calibrate.cli.calibrate; os.chdir({str(tmp_path)!r}); os.getuid() or os.setuid(65534)"
    process = start("calibrate", *(file.name for file in files), "-o", output.name, before=unprivileged)
    _, said = process.communicate(timeout=60)
    tmp_path.chmod(0o755)
    assert (process.returncode, "Cannot write out.tflite: Permission denied" in said) == (2, True)
    assert contents(tmp_path) == before


def test_an_output_gets_the_usual_permissions_and_a_link_stays_a_link(tmp_path, output):
    mode, link = output.stat().st_mode, tmp_path / "link"
    link.symlink_to(output)
    write_atomically(link, b"new")
    assert (link.is_symlink(), output.stat().st_mode) == (True, mode)
    assert contents(tmp_path) == {"link": b"new", output.name: b"new"}


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InputError, match="device or pipe"):
        write_atomically(pipe, b"new")
    assert stat.S_ISFIFO(pipe.stat().st_mode)


@pytest.mark.slow
@pytest.mark.parametrize("number", [None, signal.SIGTERM])
def test_a_terminal_shows_progress_and_gets_its_cursor_back(tmp_path, output, number):
    ours, theirs = os.openpty()
    files, environment = (endless if number else network)(tmp_path), os.environ | {"TERM": "xterm"}
    process = start("calibrate", *files, "--effort=fast", "-o", output, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # the terminal has closed
        while True:
            shown += os.read(ours, 4096)
            if number and b"Running the float model" in shown:
                wait_until(lambda: len(living(process.pid)) > 1)
                process.send_signal(number)
                number = None
    os.close(ours)
    if process.wait() == 0:
        assert all(text in shown for text in (b"Measuring ranges", b"100%", b"Verifying", b" dB"))
    else:
        assert process.returncode == 143
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
