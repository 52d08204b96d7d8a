"""Damage to text files: tables, lists, class names, prose and JSON."""

import json
import re
from collections.abc import Iterator
from random import Random

from mutations import NUMBERS

_WORDS = (
    *("", " ", '"', '""', ",", ";", "\t", "|", "#", "\\", "\0", "\r", "\x0c", "\x1b[2J", "\ufeff", "\u2028", "\udcff"),
    *("nan", "-inf", "1e999", "1e-999", "3e38", "-0", "1,234", "1.2.3", "(1)", "-", ".", "0x1F", "²", "٣", "½", "True"),
    *("9" * 19, "9" * 20, "9" * 400, "9" * 5000, "w" * 140_000, "1," * 3000, " " * 20_000, "a.b " * 3000),
    *("label", "time", "y", "total", "2024-01-02 03:04", "x", "x/", "x.txt", "x/9.bin", "x.npz", "input_0.pb", "猫"),
)
_JSON = (None, True, "", "w1", "BPE", "Unigram", "WordPiece", "ByteLevel", 0.5, 2**40, [], {}, [[]], ["a b"], *NUMBERS)


def damage_text(rng: Random, content: bytes) -> tuple[str, bytes]:
    kind = rng.choice(["truncation", "encoding", "lines", "lines", "words", "words", "words", "column", "column"])
    if kind == "truncation":
        return kind, content[: rng.choice([0, 1, rng.randrange(len(content)), rng.randrange(len(content))])]
    if kind == "encoding":
        return kind, f"{content.decode()}é".encode(rng.choice(["utf-16", "utf-16-be", "utf-32", "cp1252", "cp037"]))
    lines = [re.split(r"([,;\t ])", line) for line in content.decode().splitlines()]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, word = rng.randrange(len(lines) or 1), rng.choice(_WORDS)
        if kind == "lines":
            lines[at : rng.choice([at, at + 1, None])] = rng.choice([[], [[word]], lines[:1], [[word]] * 3])
            continue
        place = rng.randrange(len(lines[at]))
        for line in lines[rng.randrange(2) :] if kind == "column" else [lines[at]]:
            line[place : place + rng.choice([0, 1, 1])] = [word]
    return kind, rng.choice(["\n", "\n", "\r\n", "\r"]).join(map("".join, lines)).encode(errors="surrogateescape")


def damage_json(rng: Random, content: bytes) -> tuple[str, bytes]:
    if rng.random() < 0.2:
        return damage_text(rng, content)
    root = [json.loads(content)]
    parent, key = rng.choice(list(_places(root)))
    if parent is not root and rng.random() < 0.3:
        del parent[key]
        return "missing key", json.dumps(root[0]).encode()
    parent[key] = rng.choice(_JSON)
    return "wrong value", json.dumps(root[0]).encode()


def _places(node: object) -> Iterator[tuple[dict | list, str | int]]:
    """Only the first few of a long collection, or a vocabulary would draw all the damage."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    for key in keys[:12]:
        yield node, key
        yield from _places(node[key])
