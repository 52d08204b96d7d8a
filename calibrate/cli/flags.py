"""Flags that several subcommands share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calibrate.data.settings import RESIZINGS
from qtools.errors import InputError, import_extra


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data and workers")
    group.add_argument("--samples", type=int, metavar="N", help="use at most N samples")
    add_reading_flags(group)
    group.add_argument(
        "--class-names", type=Path, metavar="FILE", help="one a line, in the order of the model's scores"
    )
    group.add_argument(
        "--tokenizer", metavar="FILE.json", help="for a language model: DATA is text, to split with this"
    )
    group.add_argument("--jobs", type=int, metavar="N", help="local workers (default: one for each available core)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run the samples on this Dask cluster")


def add_reading_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--mean", type=_numbers, metavar="M[,M,M]", help="for images: feed (pixel - mean) / std")
    group.add_argument("--std", type=_numbers, metavar="S[,S,S]", help="see --mean; pixels run from 0 to 255")
    group.add_argument("--resize", choices=RESIZINGS, help="how images get the input's size (default: stretch)")
    group.add_argument("--bgr", action="store_true", help="feed images as blue, green, red")
    group.add_argument("--columns", metavar="A,B,3:9", help="a table's columns to feed: names, or positions from 1")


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
