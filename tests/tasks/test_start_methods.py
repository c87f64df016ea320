"""Under --workers 2, a command is the same whether Luigi's processes are forked or spawned, as on macOS."""

import os
import signal

import pytest
from commands import FIT, ended, held, started

# Each job runs in a process of its own, as on Hadoop.
SPREAD = """
import contextlib, dataclasses, pipelines
from tasks.luigi_internals import console

class Spread(pipelines.Generate):
    @contextlib.contextmanager
    def session(self, store):
        with super().session(store) as session:
            print("--workers is", console.core().workers)
            yield dataclasses.replace(session, workers=2)
"""


@pytest.fixture
def start_by(tmp_path, monkeypatch):
    def choose(method):
        (tmp_path / "sitecustomize.py").write_text(
            f"import multiprocessing; multiprocessing.set_start_method({method!r})"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return choose


def outcome(folder, *arguments):
    folder.mkdir()
    with started(folder, *arguments, "--local-scheduler", "--workers", 2) as process:
        printed, errors = (text.replace(str(folder), "") for text in process.communicate(timeout=300))
    return process.returncode, printed, errors


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_results_and_refusals_are_printed(tmp_path, start_by, method):
    start_by(method)
    status, printed, errors = outcome(tmp_path / "fits", *FIT)
    assert status == 0 and "/run" in printed and "Traceback" not in errors
    refused = outcome(tmp_path / "refuses", *FIT, "--threads", 0)
    assert refused == (1, "", "error: --threads must be at least 1, not 0.\n")


def test_ctrl_c_gets_one_line(tmp_path, start_by):
    start_by("spawn")
    with held(tmp_path, *FIT, "--local-scheduler", "--workers", 2) as process:
        os.killpg(process.pid, signal.SIGINT)
        status, errors = ended(process)
    assert status in (-signal.SIGINT, 128 + signal.SIGINT) and "Traceback" not in errors
    assert errors.endswith("\nStopped by SIGINT. The same command continues the run.\n")


def test_jobs_run_in_spawned_processes(tmp_path, start_by, command):
    start_by("spawn")
    (tmp_path / "spread.py").write_text(SPREAD)
    size = ["--rows", 20, "--columns", 10, "--entries", 50, "--local-scheduler"]
    done = command("Spread", *size, "--out", "run", "--workers", 2, module="spread")
    assert "--workers is 2" in done.stdout and "/run" in done.stdout and "Traceback" not in done.stderr
