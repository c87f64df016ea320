"""The log in a run's folder."""

import logging
import re
import signal
import threading

import numpy as np
import pytest
from commands import FIT, RECIPES, ended, held, started
from folders import contents

from matrixops.errors import Failure, Refusal
from matrixops.runs import log as run_log
from matrixops.runs.log import MOST_BYTES, RunLog, note
from matrixops.runs.state import State
from matrixops.storage.local import LocalFiles
from matrixops.storage.paths import files_at
from matrixops.store import FileStore
from pipelines import NMF
from pipelines.commands import progress
from pipelines.fitting.goals import WholeFit


def test_it_tells_how_each_command_ended(tmp_path):
    for number in signal.SIGKILL, signal.SIGTERM:
        with held(tmp_path, *FIT, "--local-scheduler") as process:
            process.send_signal(number)
            ended(process)
        (tmp_path / "held").unlink()
    with started(tmp_path, *FIT, "--local-scheduler") as process:
        assert ended(process)[0] == 0
    _, killed, stopped, finished = (tmp_path / "run/run.log").read_text().strip().split("\n\n")
    assert "NMF started on " in killed and "That command was killed" in killed
    assert "iteration 2 of 5, objective " in stopped and stopped.endswith("Interrupted.")
    assert "iteration 5 of 5, objective " in finished and finished.endswith("Finished.")


def test_a_bug_leaves_its_traceback_and_a_finished_command_leaves_nothing(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(WholeFit, "work", lambda *_: 1 / 0)
        fit(NMF, RECIPES, tmp_path / "run", rank=4)
    fit(NMF, RECIPES, tmp_path / "run", rank=4)
    before = contents(tmp_path / "run")
    assert re.search(b"(?s)Failed: Traceback.*ZeroDivisionError.*Finished", before[tmp_path / "run/run.log"])
    NMF(data=RECIPES, out=tmp_path / "run", rank=4).run()
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("theirs", [b"", b"my notes\n"])
def test_a_users_file_of_that_name_is_kept(fit, tmp_path, theirs):
    (out := tmp_path / "run").mkdir()
    (out / "run.log").write_bytes(theirs)
    with pytest.raises(Refusal):
        fit(NMF, -np.ones((5, 5)), out, rank=4)
    assert contents(out) == {out / "run.log": theirs}
    for iterations in (1, 2):
        fit(NMF, RECIPES, out, rank=4, tol=0, iterations=iterations)
    assert (out / "run.log").read_bytes() == theirs and (out / "run.1.log").read_text().count("Finished") == 2


@pytest.mark.parametrize("place", ["tmp_path", pytest.param("hdfs", marks=pytest.mark.cluster)])
def test_it_is_bounded_and_seldom_written(place, request, monkeypatch):
    root = str(request.getfixturevalue(place))
    saves, find = [], run_log.find_log
    monkeypatch.setattr(run_log, "find_log", lambda store: saves.append(store) or find(store))
    with pytest.raises(Failure), RunLog(FileStore(root), "NMF") as kept:
        kept.start()
        for number in range(10_000):
            note(f"line {number}")
        raise Failure("The cluster is gone.")
    text = bytes(files_at(root).read(f"{root}/run.log"))
    assert len(saves) == 2 and MOST_BYTES - 100 < len(text) <= MOST_BYTES
    assert b"line 9999\n" in text and text.endswith(b"Failed: The cluster is gone.\n\n")


def test_lines_wait_for_a_full_disk_and_stay_with_their_own_thread(tmp_path, monkeypatch):
    def other_fit():
        with RunLog(FileStore(str(tmp_path / "other")), "CP"):
            logging.getLogger("factorflow").warning("theirs")

    with RunLog(FileStore(str(tmp_path)), "NMF") as kept:
        with monkeypatch.context() as patch:
            patch.setattr(LocalFiles, "create", lambda *_: open("/dev/full", "wb"))  # noqa: SIM115
            kept.start()
        assert not (tmp_path / "run.log").exists()
        (thread := threading.Thread(target=other_fit)).start()
        thread.join()
        logging.getLogger("factorflow").warning("ours")
        text = (tmp_path / "run.log").read_text()
    assert "NMF started" in text and "ours" in text and "theirs" not in text


def test_progress_has_the_trend_and_the_time_left(monkeypatch):
    narrator, messages = progress.Narrator(steps=1, may_converge=True), []
    for now, step, history in (0, 10, (200,)), (30, 11, (200, 150)), (60, 12, (150, 153)), (61, 12, (1, 1)):
        monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda now=now: now}))
        messages.append(narrator.tell(State(step, {}, {}, history), 12 if now == 61 else 21))
    assert messages == [
        "iteration 10 of 21, objective 200",
        "iteration 11 of 21, objective 150 (down 25%), at most 5 min left",
        "iteration 12 of 21, objective 153 (up 2%), at most 4 min left",
        "iteration 12 of 12, objective 1 (unchanged)",
    ]
