"""A command that is interrupted, killed, or started twice."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from commands import FIT, OPTIONS, ended, held, release, started

import pipelines
from matrixops.budget import parse_size
from matrixops.errors import Refusal
from tasks.display import Display
from tasks.engines.local import LocalEngine
from tasks.jobs import JobTask, TaskSession

LOCAL = (*FIT, "--local-scheduler")


@pytest.fixture
def is_undisturbed(fit, tmp_path):
    expected = fit(pipelines.NMF, **OPTIONS).factors["F"]
    return lambda: np.array_equal(pipelines.load(tmp_path / "run").factors["F"], expected)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "term"])
def test_a_signal_gets_one_line_and_a_failing_exit(fit, tmp_path, is_undisturbed, number, workers):
    with held(tmp_path, *LOCAL, "--workers", workers) as process:
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        status, errors = ended(process)
    assert status in (-number, 128 + number)
    assert "Traceback" not in errors and errors.count("Stopped by") == 1
    assert errors.endswith(f"\nStopped by {number.name}. The same command continues the run.\n")
    fit(pipelines.NMF, **OPTIONS, out=tmp_path / "run")
    assert is_undisturbed()


def test_a_fork_dies_with_its_parent(tmp_path):
    with held(tmp_path, *LOCAL, "--workers", 2) as process:
        assert int((tmp_path / "held").read_text()) != process.pid
        process.kill()
        assert ended(process)[0] == -signal.SIGKILL  # a fork that lived on would be held for ever
    assert not (tmp_path / "run/result").exists()


def test_the_death_of_a_fork_is_told(tmp_path):
    with held(tmp_path, *LOCAL, "--workers", 2) as process:
        os.kill(int((tmp_path / "held").read_text()), signal.SIGKILL)
        status, errors = ended(process)
    assert status == 1 and "died unexpectedly with exit code -9" in errors


def test_a_second_command_waits_for_the_first(tmp_path, is_undisturbed):
    with held(tmp_path, *LOCAL, "--workers", 2) as first, started(tmp_path, *LOCAL) as second:
        assert "Waiting for the other run" in second.stderr.readline()
        release(tmp_path)
        assert ended(first)[0] == 0 and ended(second) == (0, "")
    assert is_undisturbed()


def test_jobs_in_forks_report_their_costs_and_failures(fit, tmp_path, is_undisturbed, monkeypatch):
    """As on Hadoop, where --workers runs independent jobs at once."""

    @contextmanager
    def session(task, store):
        yield TaskSession(store, LocalEngine(1, parse_size(task.memory)), workers=2, display=Display(task))

    def fail(task):
        raise Refusal(f"{task} ran in {'a fork' if os.getpid() != pid else 'the test'}")

    pid = os.getpid()
    monkeypatch.setattr(pipelines.NMF, "session", session)
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="ran in a fork"):
        patch.setattr(JobTask, "run", fail)
        fit(pipelines.NMF, **OPTIONS, out=tmp_path / "run")
    assert fit(pipelines.NMF, **OPTIONS, out=tmp_path / "run").summary["costs"]["Update: G"]["jobs"] == 5
    assert is_undisturbed()


def test_a_short_chaos_run(tmp_path):
    chaos = [sys.executable, Path(__file__).parents[2] / "scripts/chaos", "--kills=10", "--kills-per-fit=2"]
    done = subprocess.run(chaos, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for word in ("10 in all", "NMF", "ConvexNMF", "TriFactorization", "FlexiFaCT", "CP", "luigid", "SIGKILL"):
        assert f" {word}" in done.stdout
