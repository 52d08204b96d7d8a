"""Flags that several subcommands share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qtools.errors import InputError, import_extra


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data and workers")
    group.add_argument("--samples", type=int, metavar="N", help="use at most N samples")
    group.add_argument("--mean", type=_numbers, metavar="M[,M,M]", help="for images: feed (pixel - mean) / std")
    group.add_argument("--std", type=_numbers, metavar="S[,S,S]", help="see --mean; pixels run from 0 to 255")
    group.add_argument(
        "--tokenizer", metavar="FILE.json", help="for a language model: DATA is text, to split with this"
    )
    group.add_argument("--jobs", type=int, metavar="N", help="local workers (default: one for each available core)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run the samples on this Dask cluster")


@contextmanager
def executor_for(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    distributed = import_extra("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}. Check the address.") from None
    with client:
        yield client.get_executor(pure=False)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers with commas between") from None
