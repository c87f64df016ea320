"""Workers that one Hadoop job hosts for the whole command."""

import os
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
from browser import new_page
from commands import RECIPES, Luigid, started
from distributed import Client, Security
from observations import same_bits
from oracles import counts
from web_ui import row_of

import pipelines
from matrixops.errors import Failure, Refusal
from matrixops.matrix import Matrix
from matrixops.runs.folder import DATA
from matrixops.storage.hdfs import connect
from matrixops.store import FileStore
from pipelines import CP, NMF, ConvexNMF, FlexiFaCT, Recommend, SelectRank, TriFactorization
from pipelines.fitting.rule_solver import RuleSolver
from pipelines.results.reading import read_summary
from tasks.engines.hadoop.resident import ResidentEngine

pytestmark = pytest.mark.cluster
long = pytest.mark.long

RESIDENT = True
RATINGS = RECIPES.with_name("ratings.csv")
WIDE = {
    "data": counts(1500, 1400, 0.2),
    "rank": 4,
    "init": "random",
    "memory": "256KB",
    "iterations": 4,
    "tol": 0,
}
ENDLESS = ["NMF", "--data", RECIPES, "--rank", 4, "--tol", 0, "--iterations", 10**6]


def workers():
    """In the cluster's own namespace, there are no other processes like them."""
    found = psutil.process_iter(["cmdline", "name"])
    return [
        p for p in found if (p.info["cmdline"] or [])[-2:] == ["code", "map"] and "python" in p.info["name"]
    ]


def test_a_default_fit_is_one_application_that_leaves_nothing(command, hdfs, yarn, assert_agree):
    for out in hdfs, "local":
        done = command("NMF", "--data", RECIPES, "--rank", 4, "--out", out)
        assert "Traceback" not in done.stderr and "distributed" not in done.stderr
    assert_agree()
    assert yarn.kinds() == ["Workers"] and yarn.endings() == ["SUCCEEDED"]
    assert not workers() and ".staging" not in connect(hdfs).names(hdfs)


@long
def test_factors_and_data_may_exceed_the_workers_memory(fit, settings, hdfs, tmp_path, assert_agree):
    fit(NMF, out=tmp_path / "local", **WIDE)
    found = []
    for count in 1, 2, 5:
        settings(workers=count)
        found.append(fit(NMF, out=f"{hdfs}/{count}", **WIDE))
        assert_agree(f"{hdfs}/{count}")
    assert all(same_bits(model, found[0]) for model in found)
    assert found[0].factors["G"].nbytes > 2**18 // 8
    assert 12 * Matrix.open(FileStore(f"{hdfs}/2"), f"{DATA}/matrix").entries > 3 * 5 * 2**18


def test_one_application_reads_text_on_hdfs_and_runs_flexifacts_subepochs(
    fit, settings, hdfs, yarn, tmp_path, assert_agree
):
    settings(workers=2)
    with connect(hdfs).create(data := f"{hdfs}/ratings.csv") as file:
        file.write(RATINGS.read_bytes())
    options = {"columns": "user,item,rating", "rank": 3, "biases": True, "blocks": 2, "dtype": "float64"}
    model = fit(FlexiFaCT, data, f"{hdfs}/run", **options)
    fit(FlexiFaCT, RATINGS, tmp_path / "local", **options)
    assert_agree(f"{hdfs}/run")
    assert yarn.kinds() == ["Workers"] and model.summary["costs"]["Parse: the input"]["jobs"] == 1


@long
@pytest.mark.parametrize("task", [ConvexNMF, TriFactorization, CP])
def test_every_model(both, settings, yarn, task):
    settings(workers=2)
    both(task, counts(900, 60), rank=4, iterations=3, memory="256KB")
    assert yarn.kinds() == ["Workers"]


def test_select_rank_and_serving_each_take_one_application(hdfs, yarn, tmp_path):
    for root in hdfs, tmp_path:
        SelectRank(data=RECIPES, ranks="3,4", out=f"{root}/ranks").run()
        Recommend(model=f"{root}/ranks/ranks/4", out=f"{root}/lists.csv").run()
    scores = [read_summary(FileStore(f"{root}/ranks"))["scores"] for root in (hdfs, tmp_path)]
    assert scores[0] == [pytest.approx(score, rel=1e-9) for score in scores[1]]
    assert len(bytes(connect(hdfs).read(f"{hdfs}/lists.csv")).splitlines()) == 961
    assert yarn.kinds() == ["Workers"] * 2


@pytest.mark.parametrize("count", [2, pytest.param(1, marks=long)])
def test_a_killed_worker_changes_no_bit(fit, settings, hdfs, monkeypatch, caplog, count):
    settings(workers=count)
    options, steps, step = WIDE | {"data": counts(1500, 60)}, [], RuleSolver.step
    expected = fit(NMF, out=f"{hdfs}/undisturbed", **options)

    def killing(solver, runner, state, folder):
        steps.append(state.step)
        if len(steps) == 3:
            workers()[0].kill()
        return step(solver, runner, state, folder)

    monkeypatch.setattr(RuleSolver, "step", killing)
    assert same_bits(fit(NMF, out=f"{hdfs}/run", **options), expected)
    assert "Going on from what was saved" in caplog.text


@contextmanager
def iterating(folder, hdfs, yarn, *options):
    with started(folder, *ENDLESS, "--out", hdfs, *options) as driver:
        yarn.until(
            lambda: driver.poll() is not None or connect(hdfs).names(f"{hdfs}/iterations") and workers()
        )
        assert driver.poll() is None, driver.stderr.read()
        yield driver


def test_the_fit_is_closed_to_others_shows_in_luigid_and_dies_with_its_driver(tmp_path, settings, hdfs, yarn):
    settings(workers=2)
    (luigid := Luigid(tmp_path)).start()
    try:
        with iterating(tmp_path, hdfs, yarn, *luigid.option) as driver:
            yarn.until(lambda: "on 2 workers" in (luigid.tasks()["NMF"].get("status_message") or ""))
            with new_page() as page:
                link = row_of(page, luigid, "NMF").locator("a[title='Track Progress']").get_attribute("href")
            assert link.startswith("http") and yarn.applications()[0]["id"] in link
            assert b"NMF started on " in bytes(connect(hdfs).read(f"{hdfs}/run.log"))
            ours = [psutil.Process(driver.pid), *workers()]
            ports = [c.laddr for p in ours for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
            assert len(ports) == 3
            for address in ports:
                assert_closed(address)
            assert_keys_are_private(hdfs, ours)
            os.kill(driver.pid, signal.SIGKILL)
            yarn.until(lambda: not workers())
            assert len(yarn.endings()) == 1
    finally:
        luigid.kill()


def assert_closed(address):
    anonymous = ssl.create_default_context()
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    stranger = Security.temporary().get_connection_args("client")["ssl_context"]
    stranger.verify_mode = ssl.CERT_NONE
    for context in None, anonymous, stranger:
        answer = b""
        with socket.create_connection(address, 10) as plain, suppress(ssl.SSLError, ConnectionError):
            connection = context.wrap_socket(plain) if context else plain
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            answer = connection.recv(100)
        assert answer[:1] in (
            b"",
            b"\x15",
        )  # nothing, or TLS's own alert; a Dask server greets whom it lets in
    with pytest.raises(OSError):
        Client(f"tcp://{address.ip}:{address.port}", timeout=1, set_as_default=False)


def assert_keys_are_private(hdfs, processes):
    listing = subprocess.run(
        ["hadoop", "fs", "-ls", "-R", f"{hdfs}/.staging"], capture_output=True, text=True
    )
    rights = {line.split()[-1]: line.split()[0] for line in listing.stdout.splitlines()}
    (keys,) = (path for path in rights if path.endswith("/keys"))
    assert (rights[keys], rights[os.path.dirname(keys)]) == ("-rw-------", "drwx------")
    assert b"PRIVATE KEY" in bytes(connect(hdfs).read(keys))
    for process in processes:
        assert "PRIVATE KEY" not in str([process.cmdline(), process.environ()])
    assert "PRIVATE KEY" not in open(f"{processes[-1].cwd()}/order.json").read()  # noqa: SIM115


@long
def test_it_starts_with_the_containers_that_the_queue_grants(both, settings, yarn):
    settings(workers=6, properties="mapreduce.map.memory.mb = 4096")  # the cluster has room for two
    both(NMF, **WIDE | {"data": counts(1500, 60)})
    assert len(yarn.endings()) == 1


@long
def test_an_application_that_someone_killed_stops_the_fit(tmp_path, hdfs, yarn):
    with iterating(tmp_path, hdfs, yarn) as driver:
        subprocess.run(["yarn", "application", "-kill", yarn.applications()[0]["id"]], check=True)
        assert "was killed" in driver.communicate(timeout=120)[1]
    assert driver.returncode == 1 and yarn.endings() == ["KILLED"]


@long
def test_workers_that_cannot_reach_the_driver_give_way_to_a_job_for_each_round(
    both, yarn, monkeypatch, caplog
):
    host = ResidentEngine._host

    def blocked(engine):
        engine.address = "tls://127.0.0.1:1"
        return host(engine)

    monkeypatch.setattr(ResidentEngine, "_host", blocked)
    both(NMF, RECIPES, rank=4, init="random", iterations=1)
    assert caplog.text.count("cannot reach this machine") == 1
    assert yarn.kinds()[:2] == ["Workers", "Pass"]
    assert yarn.applications()[1]["startedTime"] - yarn.applications()[0]["startedTime"] < 60_000


def test_workers_without_dask_give_way_too(both, settings, yarn, tmp_path, caplog):
    (tmp_path / "distributed.py").write_text("raise ImportError('No module named distributed')")
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    settings(python_executable=python)
    both(pipelines.NMFIteration, RECIPES, rank=4, plan="fused")
    assert "No module named distributed" in caplog.text and yarn.kinds()[:2] == ["Workers", "Pass"]


@long
def test_a_python_that_is_not_there_is_named(fit, settings, hdfs):
    settings(python_executable="/no/python", attempts=1)
    with pytest.raises(Failure, match="python_executable"):
        fit(NMF, RECIPES, hdfs, rank=4)


@long
def test_a_workers_refusal_of_bad_input_reaches_the_user(fit, hdfs):
    with connect(hdfs).create(data := f"{hdfs}/x.csv") as file:
        file.write(b"a,b,1\n" * 50_000 + b"a,b,oops\n")
    with pytest.raises(Refusal, match="line 50,001: 'oops' is not a number"):
        fit(NMF, data, f"{hdfs}/run", rank=2)
    assert not connect(hdfs).exists(f"{hdfs}/run")
