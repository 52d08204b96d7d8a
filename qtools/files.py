"""Writing files so that nothing is ever lost: whole or not at all, and never over an input."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from qtools.errors import InputError

PathLike = str | os.PathLike[str]

_DESCRIPTORS = Path("/proc/self/fd")


def check_writable(path: PathLike, inputs: Iterable[object] = ()) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is one of the input paths."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            raise InputError(
                f"{target} is a {'folder' if target.is_dir() else 'device or pipe'}. Give the name of a file to write."
            )
        for source in inputs:
            if isinstance(source, str | os.PathLike) and target.exists() and _same_file(target, Path(source)):
                raise InputError(f"{target} is also an input, and qtools never writes over one. Give another name.")
        # Not `tempfile`, which on Windows tries name after name in a folder that it may not write to.
        with _draft_name(target) as draft, _open_nameless(draft.parent) or draft.open("xb") as trial:
            trial.write(b"a full disk refuses this")
    except OSError as error:
        raise _cannot_write(target, error) from None


def make_folder(path: PathLike) -> None:
    try:
        Path(path).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Give another name.") from None
    check_writable(Path(path, "trial"))


def write_atomically(
    path: PathLike, content: bytes | str | Iterator[memoryview], inputs: Iterable[object] = ()
) -> None:
    """Replace `path`, or the file that it links to, in one step; text is written as UTF-8."""
    check_writable(path, inputs)
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        with _draft_name(path) as draft:
            nameless = _open_nameless(draft.parent)
            with nameless or draft.open("xb") as file:
                file.writelines(content if isinstance(content, Iterator) else [content])
                file.flush()
                os.fsync(file.fileno())
                if nameless:
                    # With a folder's descriptor, unused for an absolute path, Python calls linkat, which follows links.
                    os.link(f"{_DESCRIPTORS}/{file.fileno()}", draft, src_dir_fd=file.fileno())
            draft.replace(os.path.realpath(path))
    except OSError as error:
        raise _cannot_write(Path(path), error) from None


@contextmanager
def _draft_name(path: PathLike) -> Iterator[Path]:
    """A new name beside the real file. Nothing of that name is left afterwards."""
    draft = Path(os.path.realpath(path)).parent / f".qtools-{os.urandom(6).hex()}.part"
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file of which even a kill leaves nothing, where the system and the file system have such files."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _same_file(target: Path, source: Path) -> bool:
    return source.exists() and target.samefile(source)


def _cannot_write(target: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {target}: {error.strerror}. Choose a folder that exists, is writable and has room."
    )
