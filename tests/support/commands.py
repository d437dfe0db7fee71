"""Runs the command line."""

import contextlib
import io
import subprocess
import sys
from unittest import mock

from fp8kit.cli import main


def command(*arguments, cwd="."):
    """In this process, which is far quicker. An error that would give a traceback is raised."""
    line, status = ["fp8kit", *map(str, arguments)], 0
    out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
        mock.patch("sys.argv", line),
    ):
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
        if isinstance(status, str):
            print(status, file=sys.stderr)
            status = 1
    printed = (each.buffer.getvalue().decode() for each in (out, errors))
    return subprocess.CompletedProcess(line, status, *printed)


def process(*arguments, **options):
    """In a process of its own, for a test of its environment, limits or imports."""
    line = [sys.executable, "-m", "fp8kit", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)
