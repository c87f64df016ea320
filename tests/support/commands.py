"""Commands and a luigid that run in the background while a test acts on them."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tasks.luigi_internals.luigid import Impatient

BIN = Path(sys.executable).parent
RECIPES = Path(__file__).parents[2] / "examples/recipes.csv"

# An NMF that stands still in a job of its third iteration while there is a file `hold`.
HELD = """
import os, pathlib, time, luigi, pipelines
from tasks.engines.local import LocalEngine

class Held(pipelines.NMF):
    pass

class Report(luigi.WrapperTask):
    data = luigi.Parameter()
    def requires(self):
        return Held(data=self.data, out="run", rank=4, solver="mu", plan="stepwise", iterations=5, tol=0)

def run(engine, job, store, monitor, run=LocalEngine.run):
    if job.folder.startswith("iterations/000003/Update-G") and os.path.exists("hold"):
        monitor.link("http://127.0.0.1/application_1_0001")
        monitor.progress(0.25)
        pathlib.Path("pid").write_text(str(os.getpid()))
        os.rename("pid", "held")
        while os.path.exists("hold"):
            time.sleep(0.02)
        if os.path.exists("fail"):
            raise OSError(5, "The disk is on <b>fire</b>")
    return run(engine, job, store, monitor)

LocalEngine.run = run
"""
OPTIONS = {"data": RECIPES, "rank": 4, "solver": "mu", "plan": "stepwise", "iterations": 5, "tol": 0}
FIT = ["Held", "--out", "run", *(word for name, value in OPTIONS.items() for word in (f"--{name}", value))]


def until(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


@contextmanager
def started(folder, *arguments):
    """`luigi --module held ...`, as a shell would start it in the foreground."""
    (folder / "held.py").write_text(HELD)
    with subprocess.Popen(
        [BIN / "luigi", "--module", "held", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", ".")])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def held(folder, *arguments):
    """A command that has reached its third iteration. It goes on when the test calls release()."""
    (folder / "hold").touch()
    with started(folder, *arguments) as process:
        until(lambda: (folder / "held").exists() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        yield process
    release(folder)


def release(folder):
    (folder / "hold").unlink(missing_ok=True)


def ended(process):
    """Its status and its messages, once it and its forks have closed their output."""
    errors = process.communicate(timeout=120)[1]
    return process.returncode, errors


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for listed in lists for child in listed.read_text().split()]
    return [found for child in children for found in (child, *descendants(child))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Luigid(Impatient):
    """A server, and a client of it."""

    def __init__(self, folder):
        self.port, self.folder = free_port(), folder
        self.url = f"http://127.0.0.1:{self.port}"
        self.option = ("--scheduler-url", self.url)
        super().__init__(self.url, timeout=30)

    def start(self):
        options = ["--address", "127.0.0.1", "--port", str(self.port), "--state-path", self.folder / "state"]
        self.process = subprocess.Popen([BIN / "luigid", *options], stderr=subprocess.DEVNULL)
        until(self.answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def tasks(self, status=""):
        return {task["name"]: task | {"id": key} for key, task in self.task_list(status=status).items()}
