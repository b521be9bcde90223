"""The stubs, the manual and the example tell the truth."""

import functools
import re
import runpy
import sys
from pathlib import Path

import pytest
from mypy import stubtest

import custrata

PACKAGE = Path(__file__).parents[1]
BLOCKS = re.findall(r"```python\n(.*?)```", (PACKAGE / "../../docs/python.md").read_text(), re.S)


def test_the_stubs_match_the_module(monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(PACKAGE / "python"))
    assert stubtest.test_stubs(stubtest.parse_options(["custrata._native"])) == 0
    assert Path(custrata.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize("number", range(len(BLOCKS)))
def test_the_manuals_code_runs(number, make_runtime, driver, request, monkeypatch, tmp_path):
    for partner in re.findall(r"^import (torch|cupy|jax)", BLOCKS[number], re.M):
        request.getfixturevalue("real_gpu")
        pytest.importorskip(partner)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(custrata, "Runtime", functools.partial(custrata.Runtime, driver=driver))
    exec(BLOCKS[number], {})


def test_the_example_fits_its_model(make_runtime, driver, monkeypatch, capsys):
    if driver == "cuda":
        pytest.importorskip("cupy")
    monkeypatch.setattr(sys, "argv", ["", "--driver", driver, "--budget-mib", "2"])
    runpy.run_path(str(PACKAGE / "examples/least_squares.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "8 MiB of rows, at most 2 MiB on the device" in printed
    assert float(printed.split()[-1]) < 1e-3
