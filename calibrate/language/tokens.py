"""Token ids from what the user has: an array named `tokens`, or a text and its tokenizer."""

import importlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from calibrate.data import DataSource
from calibrate.data.npy import open_arrays
from calibrate.data.spool import Spool
from calibrate.runtime import RuntimeFailure
from calibrate.runtime.isolation import Child
from qtools.dtypes import Array
from qtools.errors import InputError, import_extra
from qtools.formats import ModelSource, read_bundle
from qtools.text import shorten

_TEXT = (".txt", ".text", ".md")


def read_tokens(source: DataSource, tokenizer: ModelSource | None, vocabulary: int) -> Array | None:
    """[passages, length], or [length] for running text. None if the data is something else, such as whole inputs."""
    tokens = _tokenized(source, tokenizer) if tokenizer else _stored(source)
    if tokens is None:
        return None
    if tokens.dtype.kind not in "iu" or not tokens.size:
        found = f"{tokens.dtype} values" if tokens.size else "nothing"
        raise InputError(f"The tokens hold {found}. Give whole token ids, or a text file and --tokenizer.")
    if not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise InputError(
            f"The token ids run from {tokens.min()} to {tokens.max()}, but the model's vocabulary has ids from 0 to "
            f"{vocabulary - 1}. Use the model's own tokenizer."
        )
    return tokens.reshape(-1, tokens.shape[-1]) if tokens.ndim > 1 else tokens.ravel()


def own_tokenizer(model: ModelSource, *given: DataSource | None) -> ModelSource | None:
    """A .litertlm bundle serves as the tokenizer of a text."""
    is_text = any(isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in _TEXT for data in given)
    return model if is_text and read_bundle(model) else None


def _stored(source: DataSource) -> Array | None:
    if isinstance(source, Mapping):
        return np.asarray(source["tokens"]) if list(source) == ["tokens"] else None
    if not isinstance(source, str | os.PathLike):
        return source if isinstance(source, np.ndarray) else None
    if Path(source).suffix.lower() in _TEXT:
        raise InputError(f"{source} is text, and the model reads token ids. Add --tokenizer with its tokenizer.json.")
    arrays = open_arrays(Path(source), "tokens")
    if list(arrays) != ["tokens"] or (tokens := arrays["tokens"]).dtype.kind not in "biufSU":
        return None  # the reader of ordinary data has the words for it
    return Spool().unpack(tokens, tokens.shape[0])[0 : tokens.shape[0]]


def _tokenized(source: DataSource, tokenizer: ModelSource) -> Array:
    if not isinstance(source, str | os.PathLike):
        raise InputError("--tokenizer splits a text file. Give its path as DATA, or leave out --tokenizer.")
    try:
        text = Path(source).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the text {source}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{source} is not text in UTF-8. Save it so or, if it holds ids, leave out --tokenizer."
        ) from None
    if "\0" in text:
        raise InputError(f"{source} is not text in UTF-8. Save it so or, if it holds ids, leave out --tokenizer.")
    return _split(text, tokenizer)


def _split(text: str, source: ModelSource) -> Array:
    path = Path(source) if isinstance(source, str | os.PathLike) else None

    def unreadable(error: Exception) -> InputError:
        where, cause = path or "in the bundle", shorten(str(error), 200)
        return InputError(
            f"Cannot read the tokenizer {where}: {cause}. Give the model's tokenizer.json as --tokenizer."
        )

    bundle = read_bundle(source) if not path or path.is_file() else None
    try:
        package, content = bundle.tokenizer() if bundle else ("tokenizers", Path(path or "").read_bytes())
    except (InputError, OSError, zlib.error) as error:
        raise unreadable(error) from None
    import_extra(package, "litertlm" if bundle else "tokenizers", "Splitting a text into tokens")
    with Child(partial(_encode, package, content, text)) as child:  # a damaged tokenizer can abort its process
        try:
            return np.asarray(child.receive())
        except RuntimeFailure as failure:
            raise unreadable(failure) from None


def _encode(package: str, content: bytes, text: str) -> Iterator[Array]:
    module = importlib.import_module(package)
    try:
        if package == "sentencepiece":
            ids = module.SentencePieceProcessor(model_proto=content).encode(text)
        else:
            whole = json.loads(content.decode("utf-8-sig")) | {"truncation": None, "padding": None}
            tokenizer = module.Tokenizer.from_str(json.dumps(whole))
            compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on
            ids = list(compiled.encode(text).ids)
    except Exception as error:  # the packages raise nothing narrower
        raise RuntimeFailure(str(error)) from None
    yield np.array(ids, np.int64)
