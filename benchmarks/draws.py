"""Is the default ever worse than min/max? Small healthy models, each with many draws of weights and data.

Run from the repository's root: python -m benchmarks.draws [DRAWS]
"""

import sys

import numpy as np

from calibrate import calibrate
from tests.calibrate.support import RELU, flatten
from tests.support import Builder, worst_sqnr

CALIBRATED, UNSEEN = 100, 200


def convolutions(b):
    x = b.conv(b.conv(b.input("x", (1, 8, 8, 3)), 8, activation=RELU), 8, activation=RELU)
    return b.bytes(b.dense(flatten(b, x), 8)), b.rng.uniform(-1, 1, (CALIBRATED + UNSEEN, 8, 8, 3))


def dense(b):
    x = b.dense(b.input("x", (1, 16)), 16, activation=RELU)
    return b.bytes(b.dense(x, 8)), b.rng.uniform(-1, 1, (CALIBRATED + UNSEEN, 16))


def rarely_loud(b):
    model, data = dense(b)
    return model, data * np.where(np.arange(len(data)) % 10, 0.1, 1)[:, None]


def gain(build, seed):
    model, data = build(Builder(seed))
    seen, unseen = np.split(data.astype(np.float32), [CALIBRATED])
    fast, default = (
        worst_sqnr(model, calibrate(model, seen, effort=e).model, {"x": unseen}) for e in ("fast", "default")
    )
    return default - fast


def main(draws=20):
    print("| Model | Mean gain, dB | Median | Worst | Draws over 0.5 dB below |\n| --- | --: | --: | --: | --: |")
    for build in (convolutions, dense, rarely_loud):
        gains = np.array([gain(build, seed) for seed in range(draws)])
        figures = " | ".join(f"{figure(gains):+.1f}" for figure in (np.mean, np.median, np.min))
        print(f"| {build.__name__.replace('_', ' ')} | {figures} | {(gains < -0.5).sum()} of {draws} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
