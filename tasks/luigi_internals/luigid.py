"""Clients of luigid that do not let its absence hold up a fit, and that draw nodes in its web UI."""

import html
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

import luigi
import xxhash
from luigi.rpc import RemoteScheduler, RPCError
from luigi.task_status import DONE, FAILED, PENDING, RUNNING, SUSPENDED

from matrixops.storage.paths import location

log = logging.getLogger("factorflow")

TIMEOUT_SECONDS = 2.0
NO_ANSWER = (RPCError, OSError, HTTPException, ValueError, KeyError)
NO_WORK: dict[str, Any] = {"task_id": None, "running_tasks": [], "n_pending_tasks": 0, "n_unique_pending": 0}


class Impatient(RemoteScheduler):
    """Asks once. Luigi's own client tries for a minute, and logs a traceback each time."""

    def __init__(self, url: str, timeout: float | None = TIMEOUT_SECONDS) -> None:
        super().__init__(url, timeout)
        self._rpc_retry_attempts, self._rpc_log_retries = 1, False

    def answers(self) -> bool:
        try:
            self.is_paused()
        except NO_ANSWER:
            return False
        return True


class UntilGranted(RemoteScheduler):
    """Acts as Luigi's client until luigid grants the task `last`. After that it ignores a silent luigid."""

    def __init__(self, url: str, last: str) -> None:
        super().__init__(url)
        self.last, self.is_granted = last, False
        self.impatient = Impatient(url)

    def _request(self, url: str, data: Any, **options: Any) -> Any:
        asks_for_work = url.endswith("/get_work")
        if not self.is_granted:
            reply = super()._request(url, data, **options)
            self.is_granted = asks_for_work and reply["task_id"] == self.last
            if asks_for_work and reply["n_pending_tasks"] and not (reply["task_id"] or data["current_tasks"]):
                log.warning("luigid grants no work: it is paused, or a required task is busy or has failed.")
            return reply
        try:
            return self.impatient._request(url, data, **options)
        except NO_ANSWER:
            return NO_WORK if asks_for_work else None


@dataclass(frozen=True)
class Node:
    id: str
    family: str
    params: dict[str, str]
    status: str
    deps: tuple[str, ...] = ()
    message: str = ""
    fraction: float | None = None
    link: str | None = None
    error: str | None = None


def digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))[:12]


def mark_of(task: luigi.Task) -> str:
    """It is in the id of every row of work on the task's --out, whichever command made the row."""
    return digest(location(out) if (out := getattr(task, "out", None)) else task.task_family)


def is_default(task: luigi.Task, name: str) -> bool:
    """Whether a parameter has its declared default, and would have it if it were left out."""
    parameter, value = getattr(type(task), name), task.param_kwargs[name]
    return value == parameter._default and value == parameter.task_value(task.task_family, name)


class WebUI:
    def __init__(self, task: luigi.Task, url: str, worker: str) -> None:
        self.task, self.luigid, self.worker = task, Impatient(url), worker
        self.mark = mark_of(task)
        self.owner = f"factorflow-{self.mark}"  # of the jobs; only its own worker can end a running task
        self.retries = luigi.worker.worker().keep_alive  # whether the task runs again after a failure
        self._sent: dict[str, Node] = {}
        self._has_taken_over = False

    def draw(self, root: Node, nodes: Iterable[Node], holds_lock: bool) -> None:
        """Send what has changed. If luigid does not answer, the next call sends what is missing."""
        with suppress(*NO_ANSWER), luigi.worker.fork_lock:  # a fork would inherit the DNS resolver's lock
            if not self.luigid.get_task_status_message(root.id)["statusMessage"]:  # it has lost our rows
                self._sent.clear()
            if holds_lock:
                self.luigid.ping(worker=self.owner)
                self._take_over(root.id)
                for node in nodes:
                    self._send(node, self.owner, runnable=False)
            self._send(root, self.worker, resources=self.task.process_resources())

    def _take_over(self, root: str) -> None:
        """Clear what earlier commands left unfinished. A live one that loses its row draws it again."""
        if self._has_taken_over:
            return
        for status, rows in self.luigid.task_search(self.mark).items():
            for key, row in rows.items():
                if key == root or status == DONE:
                    continue
                if key.startswith(self.owner):  # it is pending again once this command plans it
                    self.luigid.add_task(task_id=key, worker=self.owner, status=DONE, runnable=False)
                    self.luigid.set_task_progress_percentage(key, None)
                elif status != PENDING or row["status_message"]:  # any other has yet to start
                    self._remove(key, row["worker_running"] if status == RUNNING else self.owner)
        self._has_taken_over = True

    def _remove(self, key: str, worker: str) -> None:
        """luigid has no call for this, but it drops a failed batch at once."""
        cause = json.dumps("Another command has taken over.")
        self.luigid.add_task(task_id=key, worker=worker, status=FAILED, batch_id=key, deps=[], expl=cause)

    def _send(self, node: Node, worker: str, **options: Any) -> None:
        if (before := self._sent.get(node.id)) == node:
            return
        options |= {"task_id": node.id, "worker": worker, "family": node.family, "params": node.params}
        options |= {"module": self.task.task_module, "deps": node.deps, "tracking_url": node.link}
        was = before and before.status
        if node.status == DONE and was in (None, PENDING):
            self.luigid.add_task(status=RUNNING, **options)  # or its time would count from 1970
        if was == RUNNING and node.status == PENDING:
            self.luigid.add_task(status=DONE, **options)  # the only way out of RUNNING
        # luigid ignores PENDING for a task that was lately DONE, and takes SUSPENDED to mean the same.
        status = SUSPENDED if node.status == PENDING else node.status
        self.luigid.add_task(status=status, expl=node.error and json.dumps(node.error), **options)
        if node.message and not (before and before.message == node.message):
            self.luigid.set_task_status_message(node.id, html.escape(node.message))  # the UI takes it as HTML
        if node.fraction != (before and before.fraction):
            self.luigid.set_task_progress_percentage(node.id, node.fraction and round(100 * node.fraction))
        self._sent[node.id] = node


def web_ui_of(task: luigi.Task) -> WebUI | None:
    """That of the luigid which scheduled this running task, if one did."""
    reporter: Any = getattr(task.set_status_message, "__self__", None)
    if isinstance(scheduler := getattr(reporter, "_scheduler", None), RemoteScheduler):
        return WebUI(task, scheduler._url, reporter._worker_id)
    return None
