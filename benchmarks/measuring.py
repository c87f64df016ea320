"""Each contender runs in a process of its own, watched for time, private memory and progress."""

import json
import os
import pty
import re
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
THREADS = 2
BAR = r"\| *(\d+)/\d+ "  # the count in our progress bar
CALL = """import json, pkgutil, sys
print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))"""


class Unavailable(Exception):
    pass


@dataclass
class Run:
    seconds: float
    megabytes: int  # the peak of Linux's RssAnon, so mapped files do not count
    output: list[tuple[float, str]]  # each piece with its time

    @property
    def text(self) -> str:
        return "".join(piece for _, piece in self.output)

    @property
    def value(self) -> Any:
        """What the function of call() returned."""
        return json.loads(self.text.splitlines()[-1])

    def ticks(self, pattern: str = BAR) -> dict[int, float]:
        """When each count was first shown."""
        found = [(int(n), moment) for moment, piece in self.output for n in re.findall(pattern, piece)]
        return dict(sorted(dict(reversed(found)).items()))

    def pace(self, pattern: str = BAR) -> float:
        """Seconds for each count, but for the first, which loads kernels, and the last, which closes."""
        return slope([tick for tick in self.ticks(pattern).items() if tick[0] > 0][:-1])


def slope(ticks: list[tuple[int, float]]) -> float:
    if len(ticks) < 2:
        raise Unavailable("The fit was too short to time. Raise --size.")
    (first, start), *_, (last, end) = ticks
    return (end - start) / (last - first)


def run(*command: object, env: dict[str, str] | None = None) -> Run:
    """On a terminal, where programs show their progress as it happens."""
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    result, started = Run(0, 0, []), time.perf_counter()
    environment, words = os.environ | (env or {}), list(map(str, command))
    with subprocess.Popen(
        words, stdout=terminal, stderr=terminal, env=environment, cwd=tempfile.gettempdir()
    ) as process:
        os.close(terminal)
        with suppress(OSError):  # the terminal closes with the process
            while True:
                if select.select([reader], [], [], 0.02)[0]:
                    piece = os.read(reader, 2**16).decode(errors="replace")
                    result.output.append((time.perf_counter() - started, piece))
                if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    result.megabytes = max(result.megabytes, int(found[1]) // 1024)
    result.seconds = time.perf_counter() - started
    os.close(reader)
    if process.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{result.text[-3000:]}")
    return result


def call(function: Callable[..., Any], *arguments: Any) -> Run:
    name = f"{function.__module__}:{function.__name__}"
    return run(sys.executable, "-W", "ignore", "-c", CALL, name, json.dumps(arguments, default=str))


def luigi(
    task: str, out: Any, env: dict[str, str] | None = None, resumes: bool = False, **options: Any
) -> Run:
    """The command that users type."""
    if not resumes:
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
    os.sync()  # or this run would wait for the last one's writes
    given = [(k, v) for k, each in options.items() for v in (each if isinstance(each, list) else [each])]
    words = [f"--{k.replace('_', '-')}" + ("" if v is True else f"={v}") for k, v in given]
    command = [Path(sys.executable).with_name("luigi"), "--module", "pipelines", task, "--local-scheduler"]
    return run(*command, f"--out={out}", f"--threads={THREADS}", *words, env=env)


def summary(out: Path) -> dict[str, Any]:
    return json.loads((out / "result" / "summary.json").read_text())


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def repeated(measure: Callable[[], Any], most: int, seconds: float) -> list[Any]:
    """Up to `most` measurements. No new one starts after `seconds`."""
    results, end = [], time.perf_counter() + seconds
    while len(results) < most and time.perf_counter() < end:
        results.append(measure())
    return results


def median_seconds(work: Callable[[], object]) -> float:
    return statistics.median(repeated(lambda: timed(work), 5, 3))


def median_run(start: Callable[[], Run]) -> Run:
    """Of three, or of fewer if they are long. Of two it is the faster, since the first may compile."""
    runs = sorted(repeated(start, 3, 12), key=lambda run: run.seconds)
    return runs[(len(runs) - 1) // 2]
