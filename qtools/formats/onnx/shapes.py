"""Shapes that ONNX allows and .tflite does not: named dimensions, and tensors whose very rank is unknown."""

from collections.abc import Sequence

from qtools.graph import Tensor

Dims = Sequence[int | str | None]  # a size, or for a dynamic one its name if it has any
UNKNOWN = "unknown"  # the dtype of a result that only the runtime can infer


def set_dims(tensor: Tensor, dims: Dims | None) -> None:
    """None is an unknown rank."""
    signature = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in dims or ())
    tensor.shape = tuple(abs(size) for size in signature)
    tensor.shape_signature = signature if -1 in signature else None
    names = {axis: size for axis, size in enumerate(dims or ()) if isinstance(size, str) and size}
    tensor.extra = tensor.extra | {"unknown_rank": dims is None, "dim_names": names}


def dims_of(tensor: Tensor) -> Dims | None:
    if rank_of(tensor) is None:
        return None
    names = tensor.extra.get("dim_names", {})
    return [names.get(axis) if size < 0 else size for axis, size in enumerate(tensor.shape_signature or tensor.shape)]


def rank_of(tensor: Tensor) -> int | None:
    return None if tensor.extra.get("unknown_rank") and not tensor.shape else len(tensor.shape)


def is_static(tensor: Tensor) -> bool:
    return rank_of(tensor) is not None and not tensor.is_dynamic


def shaped(name: str, dtype: str, dims: Dims | None) -> Tensor:
    tensor = Tensor(name, dtype)
    set_dims(tensor, dims)
    return tensor
