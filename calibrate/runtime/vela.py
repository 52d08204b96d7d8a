"""Compile a model for the Ethos-U with Vela. Its result is looked at, never run."""

import csv
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibrate.runtime import RuntimeCrash
from qtools.errors import QtoolsError, import_extra
from qtools.formats import read_model
from qtools.graph import Op
from qtools.text import printable

U55, U85 = "ethos-u55-128", "ethos-u85-256"
NPU_OPERATOR = "ethos-u"


@dataclass(frozen=True)
class Compiled:
    content: bytes = field(repr=False)
    figures: dict[str, Any]  # Vela's estimates, as the summary gives them
    flags: tuple[str, ...] = ()

    @property
    def left_on_cpu(self) -> list[Op]:
        return [op for op in read_model(self.content).ops() if op.custom_code != NPU_OPERATOR]


def compile_for(content: bytes, accelerator: str, flags: tuple[str, ...] = ()) -> Compiled:
    import_extra("ethosu", "ethos-u", "Compiling for the NPU")
    with tempfile.TemporaryDirectory() as folder:
        source, compiled = Path(folder, "model.tflite"), Path(folder, "model_vela.tflite")
        source.write_bytes(content)
        command = [sys.executable, "-m", "ethosu.vela", source.name, "--accelerator-config", accelerator, *flags]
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
        table = next(Path(folder).glob("model_summary_*.csv")).read_text(encoding="utf-8")
        return Compiled(compiled.read_bytes(), _figures(next(csv.DictReader(table.splitlines())), accelerator), flags)


def _figures(row: dict[str, str], accelerator: str) -> dict[str, Any]:
    return {
        "accelerator": accelerator,
        "system_config": row["system_config"],
        "memory_mode": row["memory_mode"],
        "clock_hz": round(float(row["core_clock"])),
        "cycles": round(float(row["cycles_total"])),
        "sram_bytes": round(1024 * float(row["sram_memory_used"])),
        "dram_bytes": round(1024 * float(row["dram_memory_used"])),
    }
