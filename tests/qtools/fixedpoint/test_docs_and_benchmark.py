import doctest
import shutil
import subprocess
import sys

import pytest

import qtools
from tests.support import ROOT

PAGE = ROOT / "docs" / "fixed-point.md"


def test_the_page_is_right_and_names_every_function():
    text = PAGE.read_text("utf-8")
    failed, tried = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, PAGE.name, None, 0))
    assert tried and not failed
    assert [name for name in qtools.fixedpoint.__all__ if f"`{name.removesuffix('_int16')}(" not in text] == []


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_benchmarks_three_versions_agree():
    command = [sys.executable, ROOT / "benchmarks" / "fixedpoint.py", "--count", "40000"]
    assert "| `multiply_by_quantized_multiplier`, one multiplier |" in subprocess.check_output(command, text=True)
