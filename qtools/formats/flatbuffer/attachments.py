"""The ZIP of labels and other files that may follow a flatbuffer."""

import io
from collections.abc import Iterable
from typing import Any

from qtools.dtypes import Bytes
from qtools.formats import DamagedModel

MAX_ATTACHED_BYTES = 1 << 30
_END_RECORD, _END_SEARCH = b"PK\x05\x06", 22 + 65535  # the record and the longest comment
_FIRST_RECORD, _FIRST_SEARCH = b"PK\x03\x04", 256  # padding and a last table may come before it


def read_attachments(file: Bytes, model_end: int) -> dict[str, bytes]:
    """Only what follows the model is searched, since weights can spell anything."""
    tail = file[model_end:]
    if _END_RECORD not in tail[-_END_SEARCH:].tobytes() and _FIRST_RECORD not in tail[:_FIRST_SEARCH].tobytes():
        return {}
    import lzma
    import zipfile
    import zlib

    faults = zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, EOFError, OSError, ValueError, OverflowError
    try:
        with zipfile.ZipFile(_Window(file)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_ATTACHED_BYTES:
                raise DamagedModel("its appended ZIP expands to more than 1 GB")
            return {entry.filename: archive.read(entry) for entry in archive.infolist()}
    except faults as error:
        raise DamagedModel("its appended ZIP cannot be read") from error


def join_with_attachments(chunks: Iterable[bytes | memoryview], files: dict[str, bytes]) -> bytes:
    if not files:
        return b"".join(chunks)
    import zipfile

    whole = io.BytesIO()
    whole.writelines(chunks)
    with zipfile.ZipFile(whole, "w") as archive:  # starts at the current position
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # a fixed date keeps the bytes reproducible
    return whole.getvalue()


class _Window(io.RawIOBase):
    """A file over bytes in memory; BytesIO would copy them all."""

    def __init__(self, file: Bytes) -> None:
        self._file, self._position = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, len(self._file))[whence] + offset
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: Any = -1) -> bytes:
        data = self._file[self._position :][: None if size < 0 else size].tobytes()
        self._position += len(data)
        return data
