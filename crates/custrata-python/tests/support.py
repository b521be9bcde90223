"""What several test files share."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

PART = 64 << 10


def part(byte):
    return np.full(PART, byte, np.uint8)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def address_of(buffer):
    return buffer.__cuda_array_interface__["data"][0]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def run_python(code, *arguments):
    """Runs a program that can import the tests' modules. It must exit cleanly and silently."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    folder = Path(__file__).parent
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
