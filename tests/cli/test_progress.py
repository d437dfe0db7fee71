"""Progress on a terminal and in a log."""

import contextlib
import io
import os
import pty
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp8kit.cli.progress import Progress

from support.checkpoints import write_llama
from support.commands import process

HIDE_CURSOR = "\x1b[?25l"
ODD_NAME = "[bold red]x[/] [/oops] :smile: {task} \x1b[2J"
START = "import os, sys, time\nfrom fp8kit.cli.progress import Progress\n"


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")


@contextlib.contextmanager
def reporting_to(stream):
    with contextlib.redirect_stderr(stream), Progress() as progress:
        yield progress


def screen(output):
    """The lines that a terminal shows in the end. The last is the one that has the cursor."""
    lines = [""]
    for part in re.split(r"(\n|\x1b\[[\d;?]*[a-zA-Z])", output.replace("\r", "")):
        if part == "\n":
            lines.append("")
        elif part == "\x1b[2K":
            lines[-1] = ""
        elif part == "\x1b[1A":
            lines.pop()
        elif not re.fullmatch(r"\x1b\[[\d;]*m", part):  # a colour
            lines[-1] += part
    return [line.rstrip() for line in lines]


@contextlib.contextmanager
def on_a_terminal(*arguments):
    """A Python process whose stderr is a pseudo-terminal, and that terminal's other end."""
    ours, theirs = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": theirs}
    with (
        subprocess.Popen([sys.executable, *arguments], text=True, **pipes) as process,
        os.fdopen(ours, "rb", buffering=0) as terminal,
    ):
        os.close(theirs)
        yield process, terminal


def rest_of(terminal):
    found = b""
    with contextlib.suppress(OSError):  # which is how Linux ends a terminal's output
        while chunk := terminal.read(4096):
            found += chunk
    return found.decode()


@pytest.mark.parametrize(("kind", "term"), [(io.StringIO, "xterm"), (Terminal, "dumb")])
def test_a_log_gets_a_plain_line_for_each_tenth(kind, term, monkeypatch):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("FORCE_COLOR", "1")
    with reporting_to(log := kind()) as progress:
        for done in range(0, 2_000_001, 1000):
            progress.report_bytes(done, 2_000_000)
    lines = log.getvalue().splitlines()
    assert len(lines) == 11
    assert lines[5] == "[############             ]  50%    1.0 MB of 2.0 MB"
    assert all(map(str.isprintable, lines))


def test_a_terminal_keeps_one_line_for_each_stage():
    with reporting_to(terminal := Terminal()) as progress:
        for stage in ("Comparing", "Ranking", "Comparing"):
            for done in (*range(1001), 1000):
                progress.report_stage(stage, done, 1000)
            print("a library's warning", file=sys.stderr)
        progress.report_stage("Empty", 0, 0)
    *lines, last = screen(terminal.getvalue())
    stages = [re.fullmatch(r"\S+ 100% \S+ (\w+)", line)[1] for line in lines[::2]]
    assert stages == ["Comparing", "Ranking", "Comparing", "Empty"]
    assert (lines[1::2], last) == (["a library's warning"] * 3, "")
    assert terminal.getvalue().count("%") < 300  # a frame is not drawn for each report


def test_a_bar_moves_and_says_100_percent_only_when_done(monkeypatch):
    monkeypatch.setattr("fp8kit.cli.progress_bars._SECONDS_BETWEEN_FRAMES", 0)
    with reporting_to(terminal := Terminal()) as progress:
        for done, shown in ((0, " 0%"), (400, "40%"), (999, "99%")):
            progress.report_bytes(done, 1000)
            (line,) = screen(terminal.getvalue())
            assert shown in line
            assert line.endswith(f"{done} B of 1.0 kB")


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_names_are_neither_markup_nor_commands(kind):
    with reporting_to(stream := kind()) as progress:
        progress.report_stage(ODD_NAME, 1, 2)
    assert screen(stream.getvalue())[0].endswith(ODD_NAME.replace("\x1b", r"\x1b"))


@pytest.mark.parametrize(("kind", "lines_each"), [(io.StringIO, 11), (Terminal, 1)])
def test_any_thread_may_report_until_the_run_is_over(kind, lines_each):
    def work(stage):
        for done in range(201):
            progress.report_stage(stage, done, 200)

    stream, stages = kind(), [f"stage {n}" for n in range(6)]
    with contextlib.redirect_stderr(stream), ThreadPoolExecutor(6) as pool:
        with Progress() as progress:
            list(pool.map(work, stages))
        pool.submit(work, "too late").result()
    *lines, last = screen(stream.getvalue())
    assert (len(lines), last) == (6 * lines_each, "")
    assert sorted(line[-7:] for line in lines if "100%" in line) == stages


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
@pytest.mark.parametrize("closed_at", [0, 1])
def test_a_closed_stderr_ends_no_run(kind, closed_at):
    with reporting_to(stream := kind()) as progress:
        for done in range(3):
            if done == closed_at:
                stream.close()
            progress.report_bytes(done, 2)
        sys.stderr.close()  # the file that took its place


def test_a_terminal_that_goes_away_ends_no_run():
    code = """with Progress() as progress:
        progress.report_bytes(0, 2); print(flush=True); input(); progress.report_bytes(2, 2)
    \nprint("finished")"""
    with on_a_terminal("-c", START + code) as (process, terminal):
        process.stdout.readline()
        terminal.close()
        assert process.communicate("\n")[0] == "finished\n"
    assert process.returncode == 0


@pytest.mark.parametrize("end", ["error", signal.SIGINT, signal.SIGKILL])
def test_the_terminal_is_left_in_order(end):
    # A shell's background job, and so each of its children, starts with SIGINT ignored.
    code = """import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
    \nwith Progress() as progress:
        progress.report_stage("Working", 1, 2); print(flush=True); input(); raise OSError"""
    with on_a_terminal("-c", START + code) as (process, terminal):
        process.stdout.readline()
        if end == "error":
            print(file=process.stdin, flush=True)
        else:
            process.send_signal(end)
        output = rest_of(terminal)
    assert HIDE_CURSOR not in output
    assert screen(output)[0].endswith("Working")
    assert end == signal.SIGKILL or screen(output)[1].startswith("Traceback")


def test_quantize_draws_a_bar_on_a_terminal_and_imports_rich_only_there(tmp_path):
    source = write_llama(tmp_path / "source", layers=1)
    with on_a_terminal("-m", "fp8kit", "quantize", source, tmp_path / "a") as (running, terminal):
        bar, last = screen(rest_of(terminal))
        assert running.stdout.read().startswith("Wrote")
    assert re.fullmatch(r"\S+ 100% \S+ +1.2 MB of 1.2 MB", bar)
    assert last == ""
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    logged = process("quantize", source, tmp_path / "b", env=environment).stderr
    assert "100%" in logged
    assert re.search(r"\| +fp8kit.cli.progress\n", logged)
    assert not re.search(r"\| +(rich|jinja2)\b", logged)
