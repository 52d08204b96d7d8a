"""Weights quantized in blocks. The file keeps their scales in a float16 tensor, which the weights' details name."""

from dataclasses import replace
from typing import Any

import numpy as np

from qtools.formats.flatbuffer.schema import Schema
from qtools.graph import Quantization, Tensor

_KIND = "BlockwiseQuantization"


def read_blocks(tensor: Tensor) -> None:
    """In place, if its details are of the kind that LiteRT runs. Any other kind is only kept."""
    if not (quantization := tensor.quantization) or len(tensor.shape) != 2:
        return
    details = quantization.extra["details"]
    if type(details).__name__ != f"{_KIND}T" or details.zeroPoints != -1 or not isinstance(details.scales, Tensor):
        return
    data, block, (rows, columns) = details.scales.data, details.blockSize, tensor.shape
    fits = block > 0 and columns % block == 0 and data is not None and len(data) == 2 * tensor.size // block > 0
    if fits and details.scales.dtype == "float16":
        scales = np.asarray(data).view("<f2").reshape(rows, -1)
        tensor.quantization = replace(quantization, scale=scales, zero_point=np.zeros(1, np.int64), block=block)


def as_stored(tensor: Tensor, schema: Schema) -> Quantization | None:
    """The tensor's quantization with its blocks, if it has any, in the details."""
    quantization = tensor.quantization
    if not quantization or not quantization.block:
        return quantization
    extra: dict[str, Any] = quantization.extra
    if extra.get("details") is None:
        if _KIND not in schema.values("QuantizationDetails"):
            raise schema.lacks("quantization in blocks")
        details = getattr(schema.api, f"{_KIND}T")()
        details.scales = Tensor.constant(f"{tensor.name}/scales", quantization.scale, "float16")
        details.zeroPoints, details.blockSize = -1, quantization.block
        extra = {"details": details, "detailsType": schema.values("QuantizationDetails")[_KIND]}
    return Quantization(axis=quantization.axis, min=quantization.min, max=quantization.max, extra=extra)
