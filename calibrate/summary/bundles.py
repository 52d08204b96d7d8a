"""Calibrate one model of a .litertlm bundle, and put the result back among the other sections."""

from collections.abc import Callable
from dataclasses import replace

from calibrate.data import DataSource
from calibrate.language.tokens import own_tokenizer
from calibrate.options import Options
from calibrate.result import Result
from qtools.errors import InputError
from qtools.formats import ModelSource, read_bundle
from qtools.text import listed

Run = Callable[[ModelSource, DataSource | None, Options], Result]


def through_bundle(run: Run, source: ModelSource, data: DataSource | None, options: Options) -> Result:
    """Any other file is only run."""
    if not (bundle := read_bundle(source)):
        if options.section:
            raise InputError("--section chooses among the models of a .litertlm file, and this is none. Leave it out.")
        return run(source, data, options)
    chosen = bundle.model(options.section)
    tokenizer = options.tokenizer or own_tokenizer(source, data, options.eval_data)
    model = bytes(chosen.content) if options.section else source  # a path is read as its main model
    result = run(model, data, replace(options, section=None, tokenizer=tokenizer))
    content = bundle.replacing(chosen, result.model)
    note = f"Quantized the bundle's model {chosen.role!r}, and kept its other sections as they were."
    if others := [section.role for section in bundle.models if section is not chosen]:
        note += f" Among them are the models {listed(others)}; --section NAME quantizes one."
    sizes = {"bytes_before": bundle.size, "bytes_after": len(content)}
    summary = result.summary | sizes | {"notes": [note, *result.summary["notes"]]}
    return replace(result, model=content, summary=summary, _inputs=[source, *result._inputs])
