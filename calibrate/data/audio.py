"""WAV files, for a model that takes a waveform."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calibrate.data.inputs import Input
from calibrate.data.limits import MAX_SAMPLE_BYTES, check_file_size
from calibrate.data.stored import Shape, reading
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.text import counted, printable

_MOST_CHANNELS = 8


@dataclass(frozen=True, slots=True)
class WavFile:
    """One clip, cut or padded, as a batch of one."""

    path: str
    shape: Shape
    dtype: np.dtype[Any]
    length: int
    channels: int
    planar: bool

    def __getitem__(self, rows: slice) -> Array:
        clip = _read(self.path)[1][: self.length]
        if clip.dtype.kind == "u":
            wave = clip / 128 - 1
        else:  # 24-bit values come in the high bytes of 32
            wave = clip / 2.0 ** (8 * clip.itemsize - 1) if clip.dtype.kind == "i" else clip.astype(np.float64)
        wave = wave.mean(axis=1, keepdims=True) if self.channels == 1 else wave
        if self.dtype.kind == "i":
            wave = np.rint(wave * 2**15).clip(-(2**15), 2**15 - 1)
        wave = np.pad(wave, [(0, self.length - len(wave)), (0, 0)]).astype(self.dtype)
        return (wave.T if self.planar else wave).reshape(self.shape)


@dataclass
class Clips:
    """Opens the WAV files of one input, and keeps count of what is done to them."""

    item: Input
    rates: dict[int, str] = field(default_factory=dict)  # with a file that has it
    lengths: list[int] = field(default_factory=list)
    mixed_down: int = 0

    def open(self, path: str) -> WavFile:
        wanted, channels, planar = self._waveform()
        with reading(path):
            check_file_size(printable(path), Path(path).stat().st_size, MAX_SAMPLE_BYTES, "Cut it into clips.")
        rate, clip = _read(path)
        self.rates.setdefault(rate, path)
        if len(self.rates) > 1:
            listing = " and ".join(f"{printable(file)} has {rate} Hz" for rate, file in self.rates.items())
            raise InputError(f"The WAV files mix sample rates: {listing}. Resample them all to the model's rate.")
        if not len(clip):
            raise InputError(f"{printable(path)} holds no sound. Remove it.")
        if not _are_finite(clip):  # as int16 they would pass for sound
            raise InputError(f"{printable(path)} holds NaN or infinity. Export it again, or remove it.")
        if channels not in (1, clip.shape[1]):
            raise InputError(
                f"{printable(path)} has {counted(clip.shape[1], 'channel')}, but input {self.item} takes {channels}. "
                "Give recordings with as many."
            )
        self.lengths.append(len(clip))
        self.mixed_down += clip.shape[1] > channels
        length = len(clip) if wanted < 0 else wanted
        shape = (
            1,
            *(length if size < 0 else size for size in (self.item.row if len(self.item.dims) > 1 else self.item.dims)),
        )
        return WavFile(path, shape, self.item.dtype, length, channels, planar)

    def remarks(self) -> Iterator[tuple[str, bool]]:
        """Each with whether it is a warning."""
        if not self.lengths:
            return
        wanted, lengths = self._waveform()[0], np.array(self.lengths)
        done = {"mixed down to one channel": self.mixed_down}
        if wanted > 0:
            done |= {
                f"cut to {wanted} values": (lengths > wanted).sum(),
                f"padded with silence to {wanted} values": (lengths < wanted).sum(),
            }
        changes = "".join(f"; {count} {what}" for what, count in done.items() if count)
        yield f"Read {counted(len(lengths), 'WAV file')} at {next(iter(self.rates))} Hz{changes}.", False
        if wanted > 0 and not 0.5 < np.median(lengths) / wanted < 2:
            yield (
                (
                    f"A typical WAV file has {np.median(lengths):.0f} values, but input {self.item} takes {wanted}. "
                    "Check that the model takes a waveform at this rate, not features, and give clips of that length."
                ),
                True,
            )

    def _waveform(self) -> tuple[int, int, bool]:
        """The length (-1 for any), the channels, and whether those come first."""
        sizes = [size for size in self.item.row if size != 1] or [-1] * (self.item.dims == (-1,))
        long = [size for size in sizes if size < 0 or size > _MOST_CHANNELS]
        if len(long) != 1 or len(sizes) > 2 or self.item.dtype not in (np.float32, np.int16):
            raise InputError(
                f"The data is WAV files, but input {self.item} is not a waveform of floats or int16. "
                "Compute the features that the model takes, and save them with numpy.savez."
            )
        return long[0], next((size for size in sizes if size != long[0]), 1), sizes[0] != long[0]


@np.errstate(all="ignore")
def _are_finite(clip: Array) -> bool:
    return clip.dtype.kind != "f" or bool(np.isfinite(clip.astype(np.float32, copy=False)).all())


def _read(path: str) -> tuple[int, Array]:
    """The rate, and [time, channels]."""
    from scipy.io import wavfile

    with reading(path), warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):  # about tags
        try:
            rate, clip = wavfile.read(path)
        except ValueError as error:
            cause = str(error)[:120].rstrip(".")
            raise InputError(printable(f"Cannot read {path} ({cause}). Save it as a WAV file of plain PCM.")) from None
    return rate, clip[:, None] if clip.ndim == 1 else clip
