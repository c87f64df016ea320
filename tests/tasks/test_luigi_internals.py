"""Luigi's private and undocumented names: each one that we use exists, and only one folder uses them."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import luigi
import pytest
from luigi.cmdline_parser import CmdlineParser
from luigi.rpc import RemoteScheduler
from luigi.scheduler import Scheduler
from luigi.worker import TaskProcess, TaskStatusReporter

from tasks.jobs import WORKER, _new_task
from tasks.luigi_internals.luigid import web_ui_of

ROOT = Path(__file__).parents[2]
SOURCES = [path for package in ("tasks", "pipelines") for path in (ROOT / package).rglob("*.py")]
INSIDE = [path for path in SOURCES if path.parent.name == "luigi_internals"]

# What Luigi's manual teaches, beside the classes of its top level.
DOCUMENTED = re.compile(
    r"luigi(\.[A-Z][\w.]*|\.build|\.(target|format|task_status|util|contrib\.hdfs\.target)\.\w+"
    r"|\.configuration\.get_config|\.scheduler\.Scheduler|\.worker\.Worker|\.(task|parameter)\.[a-zA-Z]\w*)?"
)


def luigi_names(path):
    """Each name that the file imports from Luigi or reaches through one, in full."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    full = {"luigi": "luigi"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "luigi":
            full |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    chains = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and node not in inner]
    split = [chain.partition(".") for chain in chains if re.fullmatch(r"[\w.]+", chain)]
    return {*full.values(), *(f"{full[first]}.{rest}" for first, _, rest in split if first in full)}


def private_words(path):
    """Attributes, overriding methods and getattr() strings that start with one underscore."""
    return set(re.findall(r'(?:\.|    def |")(_[a-z]\w*)', path.read_text()))


class Probe(luigi.Task):
    size = luigi.IntParameter(1)


def objects():
    """One of each kind whose private attributes we read, set or override."""
    client = RemoteScheduler("http://127.0.0.1:1")
    return {
        "client": client,
        "reporter": TaskStatusReporter(client, "task", "worker", None),
        "parser": CmdlineParser(["Probe"]),
        "parameter": luigi.Parameter(1),
        "task": Probe(),
    }


USED = {
    "client": ["_request", "_url", "_rpc_retry_attempts", "_rpc_log_retries", "is_paused", "ping", "add_task"]
    + ["get_task_status_message", "set_task_status_message", "set_task_progress_percentage", "task_search"],
    "reporter": ["_scheduler", "_worker_id"],
    "parser": ["_instance", "known_args"],
    "parameter": ["_default", "task_value", "_parser_kwargs", "_warn_on_wrong_param_type"],
}


@pytest.mark.parametrize("name", sorted({name for path in INSIDE for name in luigi_names(path)}))
def test_a_name_is_still_there(name):
    assert pkgutil.resolve_name(name) is not None or name.endswith("._instance")


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in USED.items() for name in names])
def test_an_attribute_is_still_there(kind, name):
    assert hasattr(objects()[kind], name)


def test_only_one_folder_uses_internals():
    theirs = {name for thing in objects().values() for name in dir(thing)}
    assert any(not DOCUMENTED.fullmatch(name) for path in INSIDE for name in luigi_names(path))
    for path in SOURCES:
        if path in INSIDE:
            assert private_words(path) & theirs <= {name for names in USED.values() for name in names}, path
        else:
            assert not private_words(path) & theirs - {"_request"}, path  # our tasks have their own
            assert not [name for name in luigi_names(path) if not DOCUMENTED.fullmatch(name)], path


def test_the_parser_and_the_settings_keep_their_names():
    given = vars(CmdlineParser(["Probe"]).known_args)
    options = {"log_level", "scheduler_host", "scheduler_port", "scheduler_url", "no_lock", "local_scheduler"}
    assert {"root_task", "core_workers", *(f"core_{name}" for name in options)} <= given.keys()
    assert WORKER.keys() <= set(luigi.worker.worker.get_param_names())


def test_luigid_still_takes_what_we_send():
    sent = {"task_id", "worker", "family", "params", "module", "deps", "tracking_url", "expl", "runnable"}
    assert (
        sent | {"status", "resources", "batch_id"} <= inspect.signature(Scheduler.add_task).parameters.keys()
    )


def test_a_running_task_leads_to_its_luigid():
    class Running(luigi.Task):
        def run(self):
            self.ui = web_ui_of(self)

    task = Running()
    TaskProcess(task, "worker", luigi.worker.DequeQueue(), objects()["reporter"]).run()
    assert (task.ui.luigid._url, task.ui.worker) == ("http://127.0.0.1:1", "worker")


def test_job_tasks_stay_out_of_the_instance_cache():
    assert _new_task("Update", "G", "folder") is not _new_task("Update", "G", "folder")
