"""Tiny language models: one that reads a passage at once, and one that decodes from a cache."""

import numpy as np

from qtools.formats import write_model
from qtools.graph import Model, Signature
from tests.support import Builder

VOCABULARY, WIDTH, SLOTS = 160, 64, 32


def passages(count, length=24, seed=0):
    return {"tokens": np.random.default_rng(seed).integers(VOCABULARY, size=(count, length))}


def _embed(b, length, name):
    tokens = b.input(name, (1, length), "int32")
    flat = b.op("RESHAPE", [tokens, [length]], (length,), "int32")
    rows = b.op("EMBEDDING_LOOKUP", [flat, b.rng.normal(size=(VOCABULARY, WIDTH))], (length, WIDTH))
    return tokens, b.op("RESHAPE", [rows, [1, length, WIDTH]], (1, length, WIDTH))


def _head(b, x, sharpness):
    return b.dense(x, VOCABULARY, weights=b.weights((VOCABULARY, WIDTH), WIDTH) * sharpness, name="logits")


def plain(length=24, sharpness=8):
    b = Builder()
    return b.bytes(_head(b, b.dense(_embed(b, length, "tokens")[1], WIDTH, name="hidden"), sharpness))


def cached(sharpness=8):
    """Each token adds the mean of the cache, so a step is right only if the cache is."""
    graphs, signatures = [], []
    for key, length in ("prefill_8", 8), ("decode", 1):
        b = Builder()  # the same seed, so the same weights
        b.count = 100 * len(graphs)
        tokens, x = _embed(b, length, f"{key}_tokens")
        position = b.input(f"{key}_pos", (length,), "int32")
        cache = b.input(f"{key}_cache", (1, SLOTS, WIDTH))
        first = b.op("SLICE", [position, [0], [1]], (1,), "int32")
        start = b.op("CONCATENATION", [[0], first, [0]], (3,), "int32", axis=0)
        filled = b.op("DYNAMIC_UPDATE_SLICE", [cache, b.dense(x, WIDTH), start])
        outputs = {"kv_cache_0": filled}
        if length == 1:
            past = b.op("MEAN", [filled, [1]], (1, 1, WIDTH), keep_dims=True)
            outputs["logits"] = _head(b, b.op("ADD", [x, b.op("MUL", [past, 4.0])]), sharpness)
        inputs = {"tokens": tokens, "input_pos": position, "kv_cache_0": cache}
        signatures.append(Signature(key, len(graphs), inputs, outputs))
        graphs.append(b.graph(*outputs.values()))
    return write_model(Model(graphs, signatures))
