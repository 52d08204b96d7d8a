import numpy as np

from calibrate.bundled import example
from calibrate.data import load_samples
from qtools.formats import read_model
from tests.support import run_litert


def test_the_example_is_small_clean_and_accurate():
    files = example()
    model = read_model(files.model)
    calibration, evaluation = load_samples(files.calibration, model), load_samples(files.evaluation, model)
    assert (len(calibration), len(evaluation), calibration.warnings + evaluation.warnings) == (200, 1000, [])
    assert sum(path.stat().st_size for path in (files.model, files.calibration, files.evaluation)) < 10**6
    (scores,) = run_litert(files.model.read_bytes(), dict(np.load(files.evaluation)))
    assert scores.shape[1] == len(files.class_names)
    assert np.mean(scores.argmax(axis=1) == evaluation.labels) > 0.9
