"""Fitting gives the same bytes on any number of threads, on an executor, and after an interruption."""

from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from calibrate import calibrate
from calibrate.methods.gptq import Hessian, column_blocks
from calibrate.refine.fitting.checkpoint import read_layers
from tests.calibrate.support import RELU, cnn, command, save
from tests.support import Builder

SAMPLES = Path(__file__).parents[2] / "samples"
MODES = [{}, {"activations": "dynamic"}]


def wide():
    b = Builder()
    x = b.dense(b.input("x", (1, 24, 16)), 1600, activation=RELU)
    return b.bytes(b.dense(x, 8)), b.samples(24)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_threads_and_executors_give_the_same_bytes(mode, always_refined):
    model, data = wide()
    expected, tiles = calibrate(model, data, jobs=1, **mode).model, []
    assert calibrate(model, data, jobs=3, **mode).model == expected

    def submit(task, *arguments):
        tiles.extend([] if arguments else [task])
        return pool.submit(task, *arguments)

    def lose(task, *arguments):
        if not arguments:
            raise BrokenExecutor
        return pool.submit(task, *arguments)

    with ThreadPoolExecutor(2) as pool:
        for function in (submit, lose):
            assert calibrate(model, data, executor=SimpleNamespace(submit=function), **mode).model == expected
    assert len(tiles) > 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_run_goes_on_from_its_checkpoint(mode, tmp_path, always_refined):
    (model, data), folder = wide(), tmp_path / "layers"
    expected = calibrate(model, data, **mode).model
    assert calibrate(model, data, checkpoint=folder, **mode).model == expected
    first, last = sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    kept, whole = first.stat().st_ino, last.read_bytes()
    last.write_bytes(whole[:100])
    assert calibrate(model, data, checkpoint=folder, **mode).model == expected
    assert first.stat().st_ino == kept and len(last.read_bytes()) == len(whole)

    other = {"x": data["x"] * 1.1}
    assert calibrate(model, other, checkpoint=folder, **mode).model == calibrate(model, other, **mode).model


@pytest.mark.slow
def test_a_checkpoint_of_one_effort_does_not_serve_another(tmp_path, always_refined):
    model, data = cnn()
    calibrate(model, data, weights="int4", checkpoint=tmp_path)
    options = {"weights": "int4", "effort": "max"}
    assert calibrate(model, data, checkpoint=tmp_path, **options).model == calibrate(model, data, **options).model


def test_a_checkpoint_of_version_1_opens():
    (layer,) = read_layers(SAMPLES / "checkpoint_v1.npz")
    assert layer.matrix.tolist() == [[[1, -127], [127, 3]]] and layer.smoothing.factors.tolist() == [1, 2]
    assert layer.one_range and layer.smoothing.shift is None


def test_a_checkpoint_that_is_a_file_is_refused(tmp_path, capsys):
    model, data = save(tmp_path, *cnn())
    status, _, error = command(capsys, "calibrate", model, data, "--checkpoint", data)
    assert status == 2 and "Cannot make the folder" in error


def test_tiles_add_up_to_the_covariance():
    patches = np.random.default_rng(0).normal(size=(1, 50, 1700)).astype(np.float32)
    covariance = np.cov(patches[0].T, bias=True) * 50
    hessian = Hessian(patches)
    difference = hessian.factor[0] @ hessian.factor[0].T - covariance[np.ix_(hessian.order, hessian.order)]
    assert np.abs(difference - np.diag(np.diag(difference))).max() < 1e-2


@pytest.mark.parametrize("width", [1, 1152, 1153, 2305, 4608, 11009])
def test_blocks_hold_each_column_once_and_keep_pairs_together(width):
    blocks = column_blocks(width)
    assert sorted(np.concatenate(blocks)) == list(range(width)) and max(map(len, blocks)) <= 1152
    assert all(np.array_equal(block % 2, np.arange(len(block)) % 2) for block in blocks)
