"""The stubs, the manual and the example tell the truth."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import custrata

PACKAGE = Path(__file__).parents[1]
DOCS = PACKAGE / "../../docs"


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S)


BLOCKS = blocks("python.md")


def test_the_stubs_match_the_module(monkeypatch):
    stubtest = pytest.importorskip("mypy.stubtest")
    monkeypatch.setenv("MYPYPATH", str(PACKAGE / "python"))
    assert stubtest.test_stubs(stubtest.parse_options(["custrata._native"])) == 0
    assert Path(custrata.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize("number", range(len(BLOCKS)))
def test_the_manuals_code_runs(number, make_runtime, driver, request, monkeypatch, tmp_path):
    for partner in re.findall(r"^import (torch|cupy|jax)", BLOCKS[number], re.M):
        request.getfixturevalue("real_gpu")
        pytest.importorskip(partner)
    monkeypatch.chdir(tmp_path)
    runtime = custrata.Runtime
    monkeypatch.setattr(custrata, "Runtime", lambda **given: runtime(**given | {"driver": driver}))
    exec(BLOCKS[number], {})


@pytest.mark.parametrize("page", ["scaling.md", "frameworks.md", "models.md"])
def test_the_code_that_needs_a_gpu_has_the_right_types(page, monkeypatch, tmp_path):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(PACKAGE)
    assert blocks(page)
    for block in blocks(page):
        (tmp_path / "block.py").write_text(block)
        report, _, status = mypy.run([str(tmp_path / "block.py")])
        assert status == 0, report


def test_the_example_fits_its_model(make_runtime, driver, monkeypatch, capsys):
    if driver == "cuda":
        pytest.importorskip("cupy")
    monkeypatch.setattr(sys, "argv", ["", "--driver", driver, "--budget-mib", "2"])
    runpy.run_path(str(PACKAGE / "examples/least_squares.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "8 MiB of rows, at most 2 MiB on the device" in printed
    assert float(printed.split()[-1]) < 1e-3
