"""CPU time and memory to load CSV data, as the rows or files grow tenfold. The best of a few fresh processes.

python -m benchmarks.tables
"""

import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from calibrate.data import load_samples
from calibrate.data.limits import MAX_TABLE_BYTES
from qtools.errors import InputError
from qtools.graph import Graph, Model, Tensor

ROUNDS = 3


def load(path: Path, dims: tuple[int, ...]) -> tuple[float, float]:
    """CPU time, without imports, and the process's peak memory in MiB."""
    start = time.process_time()
    load_samples(path, Model([Graph([Tensor("x", "float32", dims)], [], [])]))
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write(path: Path, rows: int, columns: int, **options: str) -> None:
    """A thousand rows, repeated."""
    values = np.random.default_rng(0).normal(size=(min(rows, 1000), columns)).round(5)
    header, _, body = (
        pd.DataFrame(values).add_prefix("c").assign(label="walk").to_csv(index=False, **options).partition("\n")
    )
    with path.open("w") as file:
        file.writelines([header, "\n", *[body] * (rows // len(values))])


def main() -> None:
    print("| Data | Count | CPU seconds | Times the one before | Peak MiB |\n|---|--:|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for name, dims, columns, counts, options in (
            ("Rows of 32 values", (1, 32), 32, (10**4, 10**5, 10**6), {}),
            ("The same, with decimal commas", (1, 32), 32, (10**4, 10**5), {"sep": ";", "decimal": ","}),
            ("Rows of 784 values", (1, 28, 28), 784, (10**3, 10**4), {}),
            ("Files of 128 rows", (1, 128, 3), 3, (100, 1000), {}),
        ):
            before = None
            for count in counts:
                path = Path(folder, "data.csv")
                if name.startswith("Files"):
                    write(path, dims[1], columns)
                    content, path = path.read_bytes(), Path(tempfile.mkdtemp(dir=folder))
                    for number in range(count):
                        (path / f"{number}.csv").write_bytes(content)
                else:
                    write(path, count, columns, **options)
                seconds, mebibytes = min(pool.submit(load, path, dims).result() for _ in range(ROUNDS))
                growth = f"{seconds / before:.1f}" if before else ""
                print(f"| {name} | {count:,} | {seconds:.2f} | {growth} | {mebibytes:.0f} |", flush=True)
                before = seconds
        os.truncate(path := Path(folder, "data.csv"), MAX_TABLE_BYTES + 1)
        start = time.process_time()
        try:
            load(path, (1, 32))
        except InputError as error:
            print(f"\nRefused in {1000 * (time.process_time() - start):.1f} ms: {error}")


if __name__ == "__main__":
    main()
