"""Tell a language model by its signatures, and make the positions, masks and caches that go with some tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrate.data import Sample
from qtools.dtypes import Array
from qtools.graph import Model, Signature, Tensor

_INTEGERS = ("int32", "int64")


@dataclass(frozen=True, eq=False)
class Call:
    """One signature, with each of its inputs in a known role."""

    graph: int
    tokens: Tensor
    positions: list[Tensor]
    masks: list[Tensor]
    caches: dict[str, tuple[Tensor, Tensor]]  # by the input's key: it, and the output with its next value
    logits: Tensor | None

    @property
    def length(self) -> int | None:
        """How many tokens it reads at once, if that is fixed."""
        return None if (self.tokens.shape_signature or (0,))[-1] == -1 else self.tokens.shape[-1]

    @property
    def slots(self) -> int | None:
        """How many tokens the cache holds, if a mask tells."""
        return next((mask.shape[-1] for mask in self.masks if self.caches), None)

    @cached_property
    def empty_cache(self) -> dict[str, Array]:
        return {key: np.zeros(tensor.shape, np.float32) for key, (tensor, _) in self.caches.items()}

    def sample(self, index: int, tokens: Array, start: int = 0, cache: Mapping[str, Array] | None = None) -> Sample:
        """For tokens from that position on. Every row of a batch gets the same."""
        places = np.arange(start, start + len(tokens))
        feed = {self.tokens.name: _filled(self.tokens, tokens)}
        feed |= {tensor.name: _filled(tensor, places) for tensor in self.positions}
        for mask in self.masks:
            slots = mask.shape[-1] if self.caches else len(tokens)
            visible = np.arange(slots) <= (places[:, None] if len(mask.shape) > 2 else places[-1])
            is_added = mask.dtype == "float32" and len(mask.shape) > 2
            feed[mask.name] = _filled(mask, np.where(visible, 0, -np.inf) if is_added else visible)
        feed |= {tensor.name: (cache or self.empty_cache)[key] for key, (tensor, _) in self.caches.items()}
        return Sample(index, self.graph, feed)


@dataclass(frozen=True)
class LanguageModel:
    readers: list[Call]  # those that take many tokens at once, the shortest first
    decode: Call | None  # it takes one token, and the cache

    @staticmethod
    def of(model: Model) -> LanguageModel | None:
        calls = [call for entry in model.entry_points() if (call := _call(entry))]
        decode = next((call for call in calls if call.caches and call.logits and call.length == 1), None)
        if decode:
            readers = [c for c in calls if c is not decode and c.length and c.caches.keys() == decode.caches.keys()]
            return LanguageModel(sorted(readers, key=lambda call: call.length or 0), decode)
        if (
            len(calls) != len(model.entry_points())
            or len(calls) != 1
            or calls[0].caches
            or not (out := calls[0].logits)
        ):
            return None
        tables = (op.operands for op in model.ops() if op.kind in ("EMBEDDING_LOOKUP", "GATHER", "Gather"))
        rows = {tensor.shape[0] for operands in tables for tensor in operands if len(tensor.shape) == 2}
        return LanguageModel(calls, None) if out.shape[-1] in rows and out.shape[:-1] == calls[0].tokens.shape else None

    @property
    def logits(self) -> Tensor:
        found = (self.decode or self.readers[0]).logits
        assert found
        return found


def _call(entry: Signature) -> Call | None:
    def named(word: str) -> list[Tensor]:
        return [tensor for key, tensor in entry.inputs.items() if word in key.lower() and tensor.shape]

    masks, positions = named("mask"), [tensor for tensor in named("pos") if tensor.dtype in _INTEGERS]
    others = {key: tensor for key, tensor in entry.inputs.items() if tensor not in masks + positions}
    tokens = [tensor for tensor in others.values() if tensor.dtype in _INTEGERS]
    caches = {key: (tensor, entry.outputs[key]) for key, tensor in others.items() if key in entry.outputs}
    if len(tokens) != 1 or len(tokens[0].shape) != 2 or len(caches) + 1 != len(others):
        return None
    logits = [tensor for key, tensor in entry.outputs.items() if key not in caches and len(tensor.shape) == 3]
    return Call(entry.graph, tokens[0], positions, masks, caches, logits[0] if len(logits) == 1 else None)


def _filled(tensor: Tensor, values: Array) -> Array:
    shape = (*tensor.shape[: len(tensor.shape) - values.ndim], *values.shape)
    return np.ascontiguousarray(np.broadcast_to(values, shape), "float32" if tensor.is_quantized else tensor.dtype)
