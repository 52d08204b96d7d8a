"""Passages of tokens as samples: single runs to calibrate on, and whole episodes to judge by."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrate.data import Sample, Samples
from calibrate.language.signatures import Call, LanguageModel
from calibrate.runtime.reference import Reference, output_labels, run_model
from calibrate.runtime.runnable import Episode, Runnable
from calibrate.runtime.workers import Workers
from qtools.dtypes import Array
from qtools.errors import InputError

_STEPS, _USUAL_LENGTH = 16, 128  # tokens
_HELD_OUT_SHARE, _FEWEST_TO_HOLD_OUT, _MOST_JUDGED, _LOGITS_KEPT = 8, 3, 16, 32 << 20
_DECODED, _CACHES_KEPT, _FOR_OTHER_LENGTHS = 1536, 64 << 20, 4


@dataclass(frozen=True)
class _Run:
    call: Call
    tokens: Array
    start: int = 0
    cache: Mapping[str, Array] | None = None


class Runs(Samples):
    are_alike = True

    def __init__(self, runs: Sequence[_Run]) -> None:
        super().__init__([], None, [])
        self.runs = runs
        self.shared_inputs = frozenset(t.name for call in {run.call for run in runs} for t, _ in call.caches.values())

    def __len__(self) -> int:
        return len(self.runs)

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        for index in map(int, indices):
            run = self.runs[index]
            yield run.call.sample(index, run.tokens, run.start, run.cache)

    def graph_of(self, index: int) -> int:
        return self.runs[index].call.graph

    def describe(self, index: int) -> str:
        return f"run {index} of the tokens"


class Episodes(Samples):
    """The start of each passage is read at once, and then each token from the model's own cache."""

    def __init__(self, model: LanguageModel, passages: Array) -> None:
        super().__init__([], None, [])
        self.model, self.passages = model, passages
        self.start = (model.readers[0].length or 0) if model.readers and model.decode else 0

    def __len__(self) -> int:
        return len(self.passages)

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        decode, readers, shown = self.model.decode, self.model.readers, self.model.logits.name
        calls = [*readers[:1], decode] if decode else []
        carried = {
            made.name: decode.caches[key][0].name for call in calls for key, (_, made) in call.caches.items() if decode
        }
        for index in map(int, indices):
            tokens = self.passages[index]
            runs = [call.sample(index, tokens[: self.start or None]) for call in readers[:1]]
            if decode:
                runs += [decode.sample(index, tokens[at : at + 1], at) for at in range(self.start, len(tokens) - 1)]
            yield Episode(index, runs[-1].graph, {}, runs, carried, shown)

    def graph_of(self, index: int) -> int:
        return (self.model.decode or self.model.readers[0]).graph

    def describe(self, index: int) -> str:
        return f"passage {index}"


def cut_passages(model: LanguageModel, tokens: Array, limit: int | None) -> Array:
    """[passages, length], each long enough to judge the model by."""
    first = model.readers[0].length if model.readers else 0
    least = (first or 0) + 2 if model.decode else first or 2
    if tokens.ndim == 1 or tokens.shape[1] < least:
        usual = (first or 0) + _STEPS + 1 if model.decode else first or min(_USUAL_LENGTH, max(tokens.size // 8, 2))
        tokens = _chunks(tokens, max(usual, least))
    elif not model.decode and first:
        tokens = _chunks(tokens, first)
    if not len(tokens):
        raise InputError(f"The data has too few tokens for one run of the model. Give at least {least + _STEPS}.")
    return tokens[:limit]


def hold_out(model: LanguageModel, passages: Array) -> tuple[Array, Array]:
    """The passages to fit to, and those to judge by."""
    logits = (_STEPS if model.decode else passages.shape[1]) * model.logits.shape[-1]
    count = min(max(len(passages) // _HELD_OUT_SHARE, 1), _MOST_JUDGED, max(_LOGITS_KEPT // logits, 1))
    chosen = (2 * np.arange(count) + 1) * len(passages) // (2 * count)
    return (np.delete(passages, chosen, 0) if len(passages) >= _FEWEST_TO_HOLD_OUT else passages), passages[chosen]


def record(model: LanguageModel, passages: Array, runnable: Runnable, workers: Workers) -> Reference:
    """The float model's predictions. Those of a model that looks ahead are not of the next token."""
    episodes = Episodes(model, passages)
    if decode := model.decode:
        episodes.passages = passages[:, : min(episodes.start + _STEPS, decode.slots or passages.shape[1]) + 1]
    reference = Reference.record(runnable, episodes, range(len(episodes)), workers)
    if not decode:
        changed = passages[:1].copy()
        changed[0, -1] = (changed[0, -1] + 1) % model.logits.shape[-1]
        (other,) = run_model(runnable, Episodes(model, changed), [0], workers, "Running the float model")
        before, after = (next(iter(outputs.values()))[:, :-1] for outputs in (reference.outputs[0], other))
        if not np.allclose(before, after, 1e-4, 1e-4):
            return reference
    return replace(reference, next_tokens=list(episodes.passages[:, episodes.start + 1 :]))


def calibration_runs(model: LanguageModel, passages: Array, runnable: Runnable, workers: Workers) -> Runs:
    """Each reader starts with an empty cache. A mask hides later tokens, so the one cache that a reader leaves serves
    a decoding step at every position that it read."""
    if not model.decode:
        return Runs([_Run(model.readers[0], tokens) for tokens in passages])
    readers = [call for call in model.readers if (call.length or 0) <= passages.size]
    if not readers:
        return Runs(_stepwise(model.decode, passages, runnable, workers))
    main = max(readers, key=lambda call: ((call.length or 0) <= passages.shape[1], -abs((call.length or 0) - 128)))
    chunks = _chunks(passages, main.length or 0)
    runs = [_Run(main, tokens) for tokens in chunks]
    for call in model.readers:  # their ranges are measured too
        stream = np.resize(passages, (_FOR_OTHER_LENGTHS, call.length or 0))
        runs += [_Run(call, tokens) for tokens in stream if call is not main]
    count = min(-(-_DECODED // chunks.shape[1]), _affordable(main), len(chunks))
    filled = Runs(runs[: len(chunks) : len(chunks) // count][:count])
    for run, outputs in zip(
        filled.runs, run_model(runnable, filled, range(count), workers, "Filling caches"), strict=True
    ):
        cache = _cache(main, runnable, outputs)
        runs += [_Run(model.decode, run.tokens[at : at + 1], at, cache) for at in range(len(run.tokens))]
    return Runs(runs)


def _stepwise(decode: Call, passages: Array, runnable: Runnable, workers: Workers) -> list[_Run]:
    """Without a reader, the caches are filled a token at a time."""
    passages = passages[: _affordable(decode), : decode.slots]
    passages = passages[: -(-_DECODED // passages.shape[1])]
    caches: list[Mapping[str, Array] | None] = [None] * len(passages)
    for at in range(passages.shape[1]):
        step = Runs(
            [_Run(decode, tokens[at : at + 1], at, cache) for tokens, cache in zip(passages, caches, strict=True)]
        )
        caches = [
            _cache(decode, runnable, found)
            for found in run_model(runnable, step, range(len(step)), workers, "Filling caches")
        ]
    return [
        _Run(decode, tokens[at : at + 1], at, cache)
        for tokens, cache in zip(passages, caches, strict=True)
        for at in range(len(tokens))
    ]


def _cache(call: Call, runnable: Runnable, outputs: Mapping[str, Array]) -> dict[str, Array]:
    by_name = {name: outputs[label] for label, name in output_labels(runnable.model)[call.graph].items()}
    return {key: by_name[made.name] for key, (_, made) in call.caches.items()}


def _affordable(call: Call) -> int:
    return max(_CACHES_KEPT // sum(tensor.size for tensor, _ in call.caches.values()), 1)


def _chunks(tokens: Array, length: int) -> Array:
    """Within passages, if they are long enough."""
    rows = tokens if tokens.ndim == 2 and tokens.shape[1] >= length else tokens.reshape(1, -1)
    return rows[:, : rows.shape[1] // length * length].reshape(-1, length)
