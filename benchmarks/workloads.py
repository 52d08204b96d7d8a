"""Generate the models and data that show how time and memory scale.

Run: python benchmarks/workloads.py {images,chain,large} SIZE FOLDER
"""

import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from qtools.formats.flatbuffer.writer import flatbuffer_chunks
from qtools.formats.tflite import SCHEMA
from qtools.graph import Activation, Graph, Model, Op, Tensor

SIDE, CHAIN_WIDTH, LARGE_WIDTH, VECTORS = 64, 16, 4096, 64
rng = np.random.default_rng(0)


def images(count: int, folder: Path) -> None:
    """Four convolutions, and `count` pictures as plain.npz, compressed.npz and images/."""
    tensors, ops = [Tensor("x", shape=(1, SIDE, SIDE, 3))], []
    for channels in (16, 32, 64, 64):
        _, side, _, depth = tensors[-1].shape
        weights = rng.normal(size=(channels, 3, 3, depth)) / np.sqrt(4.5 * depth)
        options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": Activation.RELU}
        ops.append(_layer("CONV_2D", tensors, weights, (1, side // 2, side // 2, channels), options))
    _save(tensors, ops, folder)
    pixels = rng.integers(0, 256, (count, SIDE // 4, SIDE // 4, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    np.savez(folder / "plain.npz", x=pixels.astype(np.float32))
    with zipfile.ZipFile(folder / "compressed.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x.npy", zipfile.Path(folder / "plain.npz", "x.npy").read_bytes())
    (folder / "images").mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / "images" / f"{number}.jpg")


def chain(operators: int, folder: Path) -> None:
    """Dense layers, each followed by a TANH."""
    tensors, ops = [Tensor("x", shape=(1, CHAIN_WIDTH))], []
    while len(ops) < operators:
        rotation = np.linalg.qr(rng.normal(size=(CHAIN_WIDTH, CHAIN_WIDTH)))[0]
        ops.append(_layer("FULLY_CONNECTED", tensors, rotation, (1, CHAIN_WIDTH), {}))
        tensors.append(tensors[-1].like(f"t{len(tensors)}"))
        ops.append(Op("TANH", [tensors[-2]], [tensors[-1]]))
    _save(tensors, ops, folder)
    np.savez(folder / "plain.npz", x=rng.standard_normal((VECTORS, CHAIN_WIDTH), np.float32))


def large(mebibytes: int, folder: Path) -> None:
    """Dense layers of 64 MiB each, stored by offset."""
    tensors, ops = [Tensor("x", shape=(1, LARGE_WIDTH))], []
    weights = rng.standard_normal((LARGE_WIDTH, LARGE_WIDTH), np.float32) / LARGE_WIDTH**0.5
    for number in range(mebibytes * 2**20 // weights.nbytes):
        ops.append(_layer("FULLY_CONNECTED", tensors, np.roll(weights, number, 0), (1, LARGE_WIDTH), {}))
    _save(tensors, ops, folder, by_offset=True)
    np.savez(folder / "plain.npz", x=rng.standard_normal((VECTORS // 4, LARGE_WIDTH), np.float32))


def _layer(kind: str, tensors: list[Tensor], weights: np.ndarray, shape: tuple[int, ...], options: dict) -> Op:
    name = f"t{len(tensors)}"
    bias = Tensor.constant(f"{name}/bias", rng.normal(size=len(weights)) / 10)
    tensors.append(Tensor(name, shape=shape))
    return Op(kind, [tensors[-2], Tensor.constant(f"{name}/weights", weights), bias], [tensors[-1]], options)


def _save(tensors: list[Tensor], ops: list[Op], folder: Path, by_offset: bool = False) -> None:
    folder.mkdir()
    with (folder / "model.tflite").open("wb") as file:
        file.writelines(flatbuffer_chunks(Model([Graph(tensors[:1], tensors[-1:], ops)]), SCHEMA, by_offset=by_offset))


if __name__ == "__main__":
    {"images": images, "chain": chain, "large": large}[sys.argv[1]](int(sys.argv[2]), Path(sys.argv[3]))
