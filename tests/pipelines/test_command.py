"""The `luigi` command, as users type it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import pipelines

ROOT = Path(__file__).parents[2]
FIT = ("NMF", "--data", ROOT / "examples/recipes.csv", "--rank", 4, "--out", "run")

PIPELINE = """
import datetime, logging, luigi, numpy as np, pipelines

class Extract(luigi.Task):
    date = luigi.DateParameter()
    def output(self):
        return luigi.LocalTarget(f"{self.date}.npy")
    def run(self):
        np.save(self.output().path, np.random.default_rng(self.date.day).random((20, 9)))

class Topics(pipelines.NMF):
    date = luigi.DateParameter()
    rank = 3
    def requires(self):
        return Extract(self.date)
    @property
    def out(self):
        return f"topics/{self.date}"

class Publish(luigi.Task):
    date = luigi.DateParameter()
    def requires(self):
        return Topics(date=self.date)
    def output(self):
        return luigi.LocalTarget(f"{self.date}.txt")
    def run(self):
        with self.output().open("w") as file:
            print(np.load(f"{self.input().path}/G.npy").shape, file=file)

class Broken(luigi.Task):
    def requires(self):
        return pipelines.NMF(data="missing.csv", rank=2, out="run")
"""


def test_a_fit_shows_progress_and_says_where_its_result_is(command, tmp_path):
    done = command(*FIT, "--workers", 2)
    assert "objective" in done.stderr and "DEBUG" not in done.stderr and "INFO" not in done.stderr
    assert str(tmp_path / "run/result") in done.stdout
    assert json.loads((tmp_path / "run/result/summary.json").read_text())["converged"]
    again = command(*FIT)
    assert again.stdout == done.stdout and not again.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (FIT[:3] + FIT[5:], "--rank is missing"),
        (FIT[:5], "--out is missing"),
        ((*FIT, "--rank", "four"), "--rank takes a whole number"),
        (("NMF", "--data", "missing.mtx", *FIT[3:]), "missing.mtx does not exist"),
        ((*FIT, "--memory", "lots"), "not a size"),
        ((*FIT, "--engine", "hadoop"), "needs an hdfs:// --out"),
        ((*FIT, "--out", "s3://bucket/run"), "neither a local path"),
    ],
)
def test_a_mistake_gets_a_line_or_two_and_a_failing_exit(command, tmp_path, arguments, cause):
    done = command(*arguments, succeeds=False)
    assert cause in done.stderr and len(done.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_the_bare_command_works_in_a_checkout(command, tmp_path):
    shutil.copy(ROOT / "luigi.cfg", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    command("NMFIteration")
    assert "garlic" in pipelines.load(tmp_path / "runs/nmf-iteration").ids["G"]


def test_a_fit_sits_between_a_users_tasks_under_range_daily(command, tmp_path):
    (tmp_path / "nightly.py").write_text(PIPELINE)
    days = ("--start", "2026-03-01", "--stop", "2026-03-03", "--days-back", 100_000)
    done = command(
        "RangeDaily", "--of", "Publish", *days, "--local-scheduler", module="nightly", env={"PYTHONPATH": "."}
    )
    assert [(tmp_path / f"2026-03-0{day}.txt").read_text() for day in (1, 2)] == ["(9, 3)\n"] * 2
    assert "Luigi Execution Summary" in done.stderr and not done.stdout


def test_luigis_exit_code_and_logging_are_its_own_under_a_users_task(command, tmp_path):
    (tmp_path / "nightly.py").write_text(PIPELINE)
    done = command("Broken", "--local-scheduler", module="nightly", env={"PYTHONPATH": "."})
    assert "DEBUG" in done.stderr and "missing.csv does not exist" in done.stderr


def test_the_failure_of_a_users_task_below_ours_is_not_hidden(command, tmp_path):
    (tmp_path / "nightly.py").write_text(PIPELINE.replace("np.save(", "open('absent.txt'); np.save("))
    done = command(
        "Topics", "--date", "2026-03-01", module="nightly", env={"PYTHONPATH": "."}, succeeds=False
    )
    assert "FileNotFoundError" in done.stderr and "absent.txt" in done.stderr


def test_a_wheel_works_away_from_the_checkout(tmp_path):
    """Dependencies come from this environment, and the project from its wheel alone."""
    source = tmp_path / "source"
    for package in "matrixops", "tasks", "pipelines":
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    shutil.rmtree(source)
    venv.create(tmp_path / "env")
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    luigi = [tmp_path / "env/bin/python", "-m", "luigi", "--module", "pipelines", *map(str, FIT)]
    subprocess.run(luigi, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert (tmp_path / "run/result/report.html").exists()
