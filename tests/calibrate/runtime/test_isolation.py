"""Whatever the runtime does, and whatever process calls, the end is a result or a clear error."""

import faulthandler
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibrate import calibrate
from calibrate.runtime import isolation
from calibrate.runtime.litert import LiteRtSession
from qtools import InputError, QtoolsError
from qtools.formats import write_model
from tests.calibrate.rules.cases import case_model
from tests.e2e.faults.support import endless, network
from tests.support import ROOT

forked = pytest.mark.skipif(not isolation.CAN_FORK, reason="the patched runtime reaches a worker by fork")


def crash(monkeypatch, number, quantized):
    run = LiteRtSession.run

    def dying(session, *arguments):
        if any(tensor.is_quantized for tensor in session.model.tensors()) == quantized:
            faulthandler.disable()
            os.write(2, b"last words\n")
            signal.raise_signal(number)
        return run(session, *arguments)

    monkeypatch.setattr(LiteRtSession, "run", dying)


@pytest.mark.slow
@forked
@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGABRT])
@pytest.mark.parametrize("which", ["float", "quantized"])
def test_a_crash_of_the_runtime_is_an_error(tmp_path, monkeypatch, which, number, effort):
    crash(monkeypatch, number, which == "quantized")
    with pytest.raises(QtoolsError, match=f"{which} model does not run.*{signal.strsignal(number)}.*last words"):
        calibrate(*network(tmp_path), effort=effort)


def test_an_endless_loop_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "SECONDS_FOR_ONE_RUN", 0.2)
    with pytest.raises(InputError, match="may never end"):
        calibrate(*endless(tmp_path), jobs=1)


@forked
def test_a_caller_that_ignores_its_children(tmp_path, monkeypatch):
    files = network(tmp_path)
    expected = calibrate(*files, effort="fast").model
    earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert calibrate(*files, effort="fast").model == expected
        crash(monkeypatch, signal.SIGSEGV, quantized=False)
        with pytest.raises(InputError, match="crashed"):
            calibrate(*files, effort="fast")
    finally:
        signal.signal(signal.SIGCHLD, earlier)


@pytest.mark.slow
def test_a_caller_with_threads(tmp_path, real_threads):
    files = network(tmp_path, save=np.savez_compressed)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: calibrate(*files).model, range(3)))
    assert results == [calibrate(*files).model] * 3


@pytest.mark.slow
def test_without_fork_the_bytes_are_the_same(tmp_path, monkeypatch):
    files = network(tmp_path, save=np.savez_compressed)
    expected = calibrate(*files).model
    monkeypatch.setattr(isolation, "CAN_FORK", False)
    assert calibrate(*files, jobs=1).model == expected


def _job(kind, tmp_path):
    if kind == "onnx":
        from tests.qtools.formats.onnx_models import small_cnn

        net, output = small_cnn(batch="N")
        return net.bytes(output), net.samples(12), {}
    if kind == "circle":
        return ROOT / "tests/samples/tico_cnn.circle", ROOT / "tests/samples/tico_cnn.npz", {"activations": "uint8"}
    if kind == "everything":
        model, data = network(tmp_path, 12)
        options = {"method": "percentile", "min_sqnr": 30, "input_shapes": {"x": (1, 8, 8, 3)}}
        return model, lambda: ([sample[None]] for sample in np.load(data)["x"]), options
    model, data = case_model(kind)
    return write_model(model), data, {}


@pytest.mark.slow
@forked
@pytest.mark.parametrize("kind", ["everything", "LSTM", "WHILE", "READ_VARIABLE", "onnx", "circle"])
def test_every_task_can_be_sent_to_another_process(tmp_path, monkeypatch, kind):
    model, data, options = _job(kind, tmp_path)
    expected, fork = calibrate(model, data, jobs=1, **options).model, isolation.Fork
    monkeypatch.setattr(isolation, "Fork", lambda job, seconds: fork(pickle.loads(pickle.dumps(job)), seconds))
    result = calibrate(model, data, jobs=1, **options)
    assert result.model == expected
    assert result.report().findings is not None
