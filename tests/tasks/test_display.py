"""A fit with a real luigid, and what its web UI shows."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from urllib.parse import quote

import luigi
import pytest
from browser import new_page
from commands import BIN, FIT, OPTIONS, RECIPES, Luigid, ended, free_port, held, release, started, until
from luigi.cmdline_parser import CmdlineParser
from web_ui import row_of, task_list

import pipelines
from matrixops.errors import flag
from matrixops.storage.local import LocalFiles
from tests.conftest import unavailable

UPDATE = "factorflow.Update: G"


@pytest.fixture
def luigid(tmp_path):
    server = Luigid(tmp_path)
    server.start()
    yield server
    server.kill()


@pytest.fixture
def page():
    with new_page() as page:
        yield page


def shown_as_held(luigid):
    """The running tasks, once luigid has caught up with a command that is held."""

    def running():
        tasks = luigid.tasks("RUNNING")
        is_complete = tasks.get(UPDATE, {}).get("progress_percentage") == 25
        return is_complete and tasks.get("Held", {}).get("progress_percentage") == 40 and tasks

    return until(running)


def test_the_web_ui_shows_the_graph_the_progress_and_a_failure(luigid, page, tmp_path):
    home = f"{luigid.url}/static/visualiser/index.html"
    with held(tmp_path, *FIT, *luigid.option) as process:
        page.goto(f"{home}#tab=graph&taskId={quote(shown_as_held(luigid)['Held']['id'])}&hideDone=0")
        page.wait_for_selector(".graph-node-a")
        nodes = {
            node.text_content(): node.get_attribute("data-task-status")
            for node in page.locator(".graph-node-a").all()
        }
        kinds = {name.partition(":")[0].removeprefix("factorflow.") for name in nodes}
        assert kinds >= {"Held", "Transpose", "MM1", "MM2Product", "MM2Summation", "MM3", "Update"}
        assert (nodes[UPDATE], nodes["factorflow.Update: F"]) == ("RUNNING", "DONE")
        assert page.locator("line.link").count() >= len(nodes) - 1
        assert {"factorflow.MM3: Gᵀ G", "factorflow.Pass: start"} <= nodes.keys() and "..." not in str(nodes)

        page.goto(f"{page.url}&visType=d3")
        page.wait_for_selector(".taskNode")
        times = list(filter(None, page.locator(".edgeLabel").all_text_contents()))
        assert times and all(time.startswith("00:0") for time in times)

        page.goto(home)
        row = page.locator("#taskTable tr", has_text="Held")
        assert row.locator("a[title='Track Progress']").get_attribute("href").endswith("application_1_0001")
        row.locator("button.statusMessage").click()
        page.locator("#statusMessageModal .progress-bar", has_text="40%").wait_for()
        message = page.locator("#statusMessageModal pre").text_content()
        assert re.fullmatch(r"iteration 2 of 5, objective \S+ \(down \S+%\), about \d+ \w+ left", message)
        assert set(row.locator(".param-name").all_text_contents()) == {"out", *OPTIONS}

        (tmp_path / "fail").touch()
        release(tmp_path)
        status, errors = ended(process)
    assert status == 1 and "Traceback" not in errors
    for name in (UPDATE, "Held"):
        page.reload()
        page.locator("#taskTable tr", has_text=name).locator("button.showError").click()
        assert "The disk is on <b>fire</b>" in page.locator("#errorModal pre").first.text_content()
    assert "Failed: [Errno 5] The disk is on <b>fire</b>" in (tmp_path / "run/run.log").read_text()

    pasted = page.locator("#errorModal pre").last.text_content()
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path)}
    subprocess.run(f"{pasted} {' '.join(luigid.option)}", shell=True, env=environment, check=True)
    assert pipelines.load(tmp_path / "run").summary["iterations"] == 5
    assert {status for _, status in task_list(page, luigid)} == {"DONE"}


def test_luigids_command_keeps_switches_and_repeated_options():
    task = pipelines.FlexiFaCT(data="x.csv", coupled=("a.csv", "b.csv"), transpose=True, biases=False, rank=2)
    words = [word for name, text in task.to_str_params().items() for word in (flag(name), text)]
    with CmdlineParser.global_instance(["FlexiFaCT", *words]) as parser:
        again = {name: getattr(parser.known_args, name) for name in task.to_str_params()}
    parsed = {name: getattr(type(task), name).parse(text) for name, text in again.items()}
    assert len(words) == 10 and pipelines.FlexiFaCT(**parsed).param_kwargs == task.param_kwargs


def test_a_killed_fit_and_its_resumption_are_one_set_of_rows(luigid, page, tmp_path):
    with held(tmp_path, *FIT, *luigid.option) as process:
        killed = shown_as_held(luigid)["Held"]["id"]
        before = task_list(page, luigid)
        process.kill()
    (tmp_path / "held").unlink()
    with held(tmp_path, *FIT, *luigid.option, "--memory", "3GB") as process:
        until(lambda: killed not in luigid.task_list(status="") and shown_as_held(luigid))
        until(lambda: task_list(page, luigid) == before)
        release(tmp_path)
        assert ended(process)[0] == 0
    after = task_list(page, luigid)
    assert {status for _, status in after} == {"DONE"}
    assert after.count(("Held", "DONE")) == after.count((UPDATE, "DONE")) == 1


def test_select_rank_waits_shows_its_stages_resumes_and_ends_full(luigid, page, tmp_path):
    def message():
        row_of(page, luigid, "SelectRank").locator("button.statusMessage").click()
        return page.locator("#statusMessageModal pre", has_text=re.compile(r"\S")).text_content()

    def said():
        return luigid.tasks().get("SelectRank", {}).get("status_message") or ""

    command = ["SelectRank", "--data", RECIPES, "--ranks", "3,4", "--out", "run", "--tol", 0, *luigid.option]
    with ExitStack() as lock:
        lock.enter_context(LocalFiles().lock(str(tmp_path / "run/.lock"), print))
        with started(tmp_path, *command, "--iterations", 10**7) as process:
            until(lambda: "Waiting" in said())
            assert message().startswith("Waiting for the other run in ")
            lock.close()
            until(lambda: "left" in said())
            row_of(page, luigid, "SelectRank").locator(
                "a[href*='tab=graph']"
            ).click()  # it hides what is done
            page.wait_for_selector(".graph-node-a")
            names = set(page.locator(".graph-node-a").all_text_contents())
            assert names >= {"SelectRank", "factorflow.Score", "factorflow.Export", "factorflow.Iterate"}
            assert "factorflow.Pass: F, G" in luigid.tasks()
            process.kill()
    shutil.rmtree(tmp_path / "run/ranks")  # which is past the iteration that comes next
    with started(tmp_path, *command, "--iterations", 3) as process:
        assert ended(process)[0] == 0
    rows = task_list(page, luigid)
    assert {status for _, status in rows} == {"DONE"} and rows.count(("SelectRank", "DONE")) == 1
    assert re.match(r"ranks/4\S*: iteration 3 of 3", message())
    page.locator("#statusMessageModal .progress-bar", has_text="100%").wait_for()


def test_ctrl_c_leaves_nothing_running(luigid, tmp_path):
    with held(tmp_path, *FIT, *luigid.option) as process:
        root = shown_as_held(luigid)["Held"]["id"]
        os.killpg(process.pid, signal.SIGINT)
        ended(process)
    assert not luigid.tasks("RUNNING")
    assert json.loads(luigid.fetch_error(root)["error"]) == "Interrupted."


def test_a_restarted_luigid_is_filled_in_again(luigid, tmp_path):
    with held(tmp_path, *FIT, *luigid.option, "--workers", 2) as process:
        graph = luigid.dep_graph(root := shown_as_held(luigid)["Held"]["id"])
        luigid.kill()
        luigid.start()
        assert shown_as_held(luigid)["Held"]["id"] == root and luigid.dep_graph(root).keys() == graph.keys()
        release(tmp_path)
        status, errors = ended(process)
    assert status == 0 and "Traceback" not in errors
    assert {task["status"] for task in luigid.tasks().values()} == {"DONE"}


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGKILL, 2), (signal.SIGSTOP, 1)], ids=["dead", "hung"]
)
def test_a_fit_ends_without_its_luigid(luigid, tmp_path, number, workers):
    with held(tmp_path, *FIT, *luigid.option, "--workers", workers) as process:
        luigid.process.send_signal(number)
        release(tmp_path)
        status, errors = ended(process)
    assert status == 0 and "Traceback" not in errors
    assert pipelines.load(tmp_path / "run").summary["iterations"] == 5


def test_luigid_holds_no_more_tasks_after_more_iterations(luigid, tmp_path):
    counts = []
    for iterations in (2, 40):
        task = pipelines.NMF(**OPTIONS | {"iterations": iterations}, out=tmp_path / str(iterations))
        assert luigi.build([task], scheduler_url=luigid.url, log_level="WARNING") and task.complete()
        counts.append(len(luigid.task_list(status="DONE")) - sum(counts))
    assert 10 < counts[0] == counts[1]


def test_a_fit_below_a_users_task_is_shown_there(luigid, tmp_path):
    with held(tmp_path, "Report", "--data", RECIPES, *luigid.option) as process:
        update = shown_as_held(luigid)[UPDATE]["id"]
        assert update in luigid.dep_graph(luigid.tasks()["Report"]["id"])
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in ended(process)[1]  # signals are left as they are


def test_a_named_luigid_that_is_absent_is_told_at_once(command):
    done = command("NMF", "--scheduler-url", f"http://127.0.0.1:{free_port()}", succeeds=False)
    assert done.stderr.startswith("error: No luigid answers at 127.0.0.1:") and done.stderr.count("\n") == 1


def test_a_paused_luigid_is_told(luigid, command):
    luigid.pause()
    done = command("NMF", "--data", RECIPES, "--rank", 4, "--out", "run", *luigid.option, succeeds=False)
    assert done.stderr.startswith("luigid grants no work: it is paused")


def test_make_ui_listens_on_loopback_only(tmp_path):
    if not (shutil.which("make") and shutil.which("ss")):
        unavailable("needs make and ss")
    server, venv = Luigid(tmp_path), BIN.parent
    make = ["make", "--old-file", venv / ".base", "ui", f"VENV={venv}", f"PORT={server.port}"]
    with subprocess.Popen(make, cwd=RECIPES.parents[1], start_new_session=True) as process:
        try:
            until(server.answers)
            listeners = subprocess.check_output(["ss", "-Hltn", f"sport = :{server.port}"], text=True)
        finally:
            os.killpg(process.pid, signal.SIGTERM)
    assert [line.split()[3] for line in listeners.splitlines()] == [f"127.0.0.1:{server.port}"]
