"""What a run needs of a language model's data."""

from dataclasses import dataclass

from calibrate.data import DataSource
from calibrate.language.passages import cut_passages
from calibrate.language.signatures import LanguageModel
from calibrate.language.tokens import read_tokens
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.formats import ModelSource
from qtools.graph import Model


@dataclass(frozen=True)
class Text:
    model: LanguageModel
    passages: Array


def read_text(
    model: Model, data: DataSource | None, tokenizer: ModelSource | None, limit: int | None = None
) -> Text | None:
    """None, unless this is a language model and the data its tokens."""
    language = LanguageModel.of(model)
    if tokenizer and not language:
        raise InputError(
            "--tokenizer is for a model that predicts the next token, and this one's signatures are not of that kind. "
            "Tokenize the text yourself, and give an array for each input."
        )
    tokens = read_tokens(data, tokenizer, language.logits.shape[-1]) if language and data is not None else None
    return Text(language, cut_passages(language, tokens, limit)) if language and tokens is not None else None
