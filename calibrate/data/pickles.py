"""Pickles and PyTorch's files run code when they are read, so their owner converts them."""

from pathlib import Path

from qtools.errors import InputError
from qtools.text import printable

_TORCH, _PICKLE = (".pt", ".pth"), (".pkl", ".pickle", ".p")
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def is_pickle(name: str, start: bytes = b"") -> bool:
    return name.lower().endswith((*_TORCH, *_PICKLE)) or start.startswith(_PICKLE_STARTS)


def refusal(path: Path, *, is_torch: bool = False) -> InputError:
    name = path.as_posix()
    module, load = (
        ("torch", f"torch.load({name!r})")
        if is_torch or name.lower().endswith(_TORCH)
        else ("pickle", f"pickle.load(open({name!r}, 'rb'))")
    )
    return InputError(
        f"{printable(str(path))} is a pickle, which could run any code if qtools read it. If you trust it, convert it "
        f"in Python (for a dict, put ** before {module}):\n"
        f"import numpy, {module}; numpy.savez('data.npz', {load})"
    )
