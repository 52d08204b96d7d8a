"""Image files, decoded and resized when they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from calibrate.data.inputs import Input
from calibrate.data.settings import Settings
from calibrate.data.stored import Shape, reading
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

# HEIC and AVIF are here so that a phone's photos get a message, and are not skipped as stray files.
IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".heic", ".avif",
}  # fmt: skip
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_BITS_PER_SAMPLE = 258  # a TIFF tag
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, slots=True)
class ImageFile:
    """One image as a batch of one."""

    path: str
    shape: Shape
    planar: bool
    settings: Settings

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8)

    def __getitem__(self, rows: slice) -> Array:
        from PIL import Image, ImageOps

        height, width, channels = (*self.shape[2:], self.shape[1]) if self.planar else self.shape[1:]
        with _opened(self.path) as image:
            image.draft(None, (2 * max(height, width),) * 2)  # JPEG decodes a large photo far faster at a smaller size
            ImageOps.exif_transpose(image, in_place=True)
            ways: dict[str | None, Callable[..., Image.Image]] = {"crop": ImageOps.fit, "letterbox": _letterbox}
            resize = ways.get(self.settings.resize, Image.Image.resize)
            resized = resize(
                _eight_bit(image, self.path).convert(_MODES[channels]), (width, height), Image.Resampling.BILINEAR
            )
        pixels = np.array(resized).reshape(1, height, width, channels)
        if self.settings.bgr and channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
        return pixels.transpose(0, 3, 1, 2) if self.planar else pixels


def open_image(path: str, item: Input, settings: Settings) -> ImageFile:
    """Reads the file only if the input leaves a side's length open."""
    dims, planar = item.dims, item.channel_axis == -3
    if len(dims) == 3 and dims[0] in (1, -1) and dims[2] not in _MODES:  # grey, with no channel axis
        dims, planar = (*dims, 1), False
    height, width, channels = (0, 0, 0) if len(dims) < 3 else (*dims[-2:], dims[-3]) if planar else dims[-3:]
    if len(dims) > 4 or channels not in _MODES:
        raise InputError(
            f"The data is images, but input {item} is not an image with 1, 3 or 4 channels. "
            "Preprocess the images as the model needs, and save them with numpy.savez."
        )
    if -1 in (height, width):
        from PIL import ImageOps

        with _opened(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            height, width = image.height if height < 0 else height, image.width if width < 0 else width
    return ImageFile(path, (1, channels, height, width) if planar else (1, height, width, channels), planar, settings)


@contextmanager
def _opened(path: str) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    with reading(path):
        try:
            with Image.open(path, formats=_FORMATS) as image:
                if image.mode == "F":
                    raise InputError(f"{printable(path)} has float pixels. Save such images as .npy files.")
                yield image
        except UnidentifiedImageError:
            raise InputError(
                f"{printable(path)} is damaged, or in none of the formats {', '.join(_FORMATS)}. Convert or remove it."
            ) from None
        except Image.DecompressionBombError:
            raise InputError(f"{printable(path)} has too many pixels to decode. Shrink or remove it.") from None


def _letterbox(image: Image, size: tuple[int, int], method: int) -> Image:
    """As `ImageOps.pad`, which fails on an image so narrow that a side rounds to nothing."""
    from PIL import Image

    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(round(side * scale), 1) for side in image.size)
    boxed = Image.new(image.mode, size)
    boxed.paste(image.resize((width, height), method), ((size[0] - width) // 2, (size[1] - height) // 2))
    return boxed


def _eight_bit(image: Image, path: str) -> Image:
    from PIL import Image

    if not image.mode.startswith("I"):
        return image.convert("RGBA") if image.mode == "P" else image
    pixels = np.asarray(image)  # deep grey, which convert() would clip at 255
    if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (32,):  # nobody fills that range, so the values tell
        if pixels.min() < 0 or pixels.max() > 65535:
            raise InputError(f"{printable(path)} has 32-bit pixels outside 0 to 65535. Save such images as .npy files.")
        if pixels.max() <= 255:
            return Image.fromarray(pixels.astype(np.uint8))
    return Image.fromarray(np.rint(pixels.clip(0, 65535) / 257).astype(np.uint8))
