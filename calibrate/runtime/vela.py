"""Compile a model for the Ethos-U with Vela. Its result is looked at, never run."""

import subprocess
import sys
import tempfile
from pathlib import Path

from calibrate.runtime import RuntimeCrash
from qtools.errors import QtoolsError
from qtools.formats import read_model
from qtools.graph import Op
from qtools.text import printable

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def operators_left_on_cpu(content: bytes, accelerator: str) -> list[Op]:
    with tempfile.TemporaryDirectory() as folder:
        source, compiled = Path(folder, "model.tflite"), Path(folder, "model_vela.tflite")
        source.write_bytes(content)
        command = [sys.executable, "-m", "ethosu.vela", source.name, "--accelerator-config", accelerator]
        done = subprocess.run(
            [*command, "--output-dir", "."], cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode or not compiled.exists():
            said = (done.stderr.strip() or done.stdout.strip() or "no message").splitlines()[-1]
            said = f"it crashed with signal {-done.returncode}" if done.returncode < 0 else said
            raise (RuntimeCrash if done.returncode < 0 else QtoolsError)(
                f"Vela cannot compile the quantized model for {accelerator}: {printable(said[:300]).rstrip('.')}. "
                "Use --target tflm to run it on the CPU, or cut out the operator at fault with `qtools extract`."
            )
        return [op for op in read_model(compiled.read_bytes()).ops() if op.custom_code != "ethos-u"]
