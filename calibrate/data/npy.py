""".npy and .npz files. Only headers are read here, and nothing is ever unpickled."""

import io
import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from calibrate.data.limits import check_expansion
from calibrate.data.pickles import refusal
from calibrate.data.spool import BLOCK_BYTES, Source, row_blocks
from calibrate.data.stored import FileArray, Shape, reading, row_bytes
from qtools.dtypes import Array
from qtools.errors import InputError

NPY_MAGIC, NPZ_MAGIC = b"\x93NUMPY", (b"PK\3\4", b"PK\5\6")
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_CHECKSUMMED_BYTES = 16 * 2**20  # past this, a checksum costs as much as running a small model
_SLAB_BYTES = 8 * BLOCK_BYTES


@dataclass(frozen=True)
class PackedNpy:
    """An array that is compressed, in Fortran order, or both."""

    path: str
    member: tuple[zipfile.ZipInfo, int] | None  # with where its bytes start
    offset: int
    stored_bytes: int
    shape: Shape
    dtype: np.dtype[Any]
    column_major: bool

    def copy_rows(self, count: int) -> Iterator[tuple[int, Array]]:
        total, row = self.shape[0], math.prod(self.shape[1:])
        check_expansion(self.path, self.stored_bytes, (total if self.column_major else count) * row_bytes(self))
        with reading(self.path), self._stream() as stream:
            stream.seek(self.offset)
            if not self.column_major:
                for rows in row_blocks(self, count):
                    yield rows.start * row, self._next(stream, (rows.stop - rows.start) * row)
                return
            step = math.ceil(_SLAB_BYTES / (total * self.dtype.itemsize))
            for start in range(0, row, step):  # each slab holds the same few values of every row
                slab = self._next(stream, min(step, row - start) * total).reshape(-1, total).T[:count]
                if step >= row:
                    yield 0, slab
                else:
                    yield from ((index * row + start, values) for index, values in enumerate(slab))

    def _next(self, stream: IO[bytes], count: int) -> Array:
        return np.frombuffer(stream.read(count * self.dtype.itemsize), self.dtype, count)

    @contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        with Path(self.path).open("rb") as file:
            if self.member is None:
                yield file
                return
            file.seek(self.member[1])
            # A ZipFile would read the whole directory again, for each of thousands of members.
            with zipfile.ZipExtFile(file, "r", self.member[0]) as member:
                yield cast(IO[bytes], member)


def open_npy(path: Path) -> Source:
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        shape, dtype, column_major = _header(file, size)
        if column_major:
            return PackedNpy(str(path), None, file.tell(), size, shape, dtype, True)
        return FileArray(str(path), file.tell(), shape, dtype)


def open_npz(path: Path) -> dict[str, Source]:
    with reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = [m for m in archive.infolist() if m.filename.endswith(".npy") and "/._" not in f"/{m.filename}"]
        if not members and any(name.endswith("data.pkl") for name in archive.namelist()):
            raise refusal(path, is_torch=True)
        if archive.infolist() and not members:
            raise InputError(
                f"{path} is a ZIP file with no NumPy arrays. Unpack it, or save the data with numpy.savez."
            )
        return {m.filename.removesuffix(".npy"): _open_member(path, file, archive, m) for m in members}


def open_arrays(path: Path, name: str) -> dict[str, Source]:
    """Those of an .npz file, or an .npy file's under that name. Any other file has none."""
    with reading(path):
        if not path.is_file():
            return {}
        with path.open("rb") as file:
            start = file.read(len(NPY_MAGIC))
    return open_npz(path) if start.startswith(NPZ_MAGIC) else {name: open_npy(path)} if start == NPY_MAGIC else {}


def _open_member(path: Path, file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Source:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others expand without a bound
        raise InputError(f"{path} is compressed in a way that NumPy does not write. Save it with numpy.savez.")
    is_plain = member.compress_type == zipfile.ZIP_STORED
    if member.header_offset + (member.file_size if is_plain else member.compress_size) > path.stat().st_size:
        raise EOFError("it ends early")
    file.seek(member.header_offset)
    start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
    with archive.open(member) as stream:
        shape, dtype, column_major = _header(stream, member.file_size)
        offset = stream.tell()
        if column_major or not is_plain:
            return PackedNpy(str(path), (member, start), offset, member.compress_size, shape, dtype, column_major)
        while member.file_size <= _CHECKSUMMED_BYTES and stream.read(BLOCK_BYTES):
            pass  # zipfile compares the checksum at the end
    return FileArray(str(path), start + offset, shape, dtype)


def _header(stream: IO[bytes], size: int) -> tuple[Shape, np.dtype[Any], bool]:
    major, _ = np.lib.format.read_magic(stream)
    length = stream.read(2 if major == 1 else 4)
    text = stream.read(min(int.from_bytes(length, "little"), 2**16))  # NumPy would read all that the length claims
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read_header(io.BytesIO(length + text))
    if not dtype.hasobject and (min(shape, default=0) < 0 or stream.tell() + math.prod(shape) * dtype.itemsize > size):
        raise EOFError(f"too short for an array of shape {shape}")
    return shape or (1,), dtype, fortran_order and len(shape) > 1
