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
from luigi.rpc import RemoteScheduler, RPCError
from luigi.task_status import DONE, PENDING, RUNNING, SUSPENDED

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


class WebUI:
    def __init__(self, task: luigi.Task, url: str, worker: str) -> None:
        self.task, self.luigid, self.worker = task, Impatient(url), worker
        self.retries = luigi.worker.worker().keep_alive  # whether the task runs again after a failure
        self._sent: dict[str, Node] = {}

    def draw(self, root: Node, nodes: Iterable[Node], owner: str) -> None:
        """Send what has changed. If luigid does not answer, the next call sends what is missing."""
        with suppress(*NO_ANSWER), luigi.worker.fork_lock:  # a fork would inherit the DNS resolver's lock
            self.luigid.ping(worker=owner)
            if not self.luigid.get_task_status_message(root.id)["statusMessage"]:  # it was restarted
                self._sent.clear()
            for node in list(nodes):  # a copy, since the fit adds to them
                self._send(node, owner, runnable=False)
            self._send(root, self.worker, resources=self.task.process_resources())

    def _send(self, node: Node, worker: str, **options: Any) -> None:
        if (before := self._sent.get(node.id)) == node:
            return
        options |= {"task_id": node.id, "worker": worker, "family": node.family, "params": node.params}
        options |= {"module": self.task.task_module, "deps": node.deps, "tracking_url": node.link}
        if before and before.status == RUNNING and node.status == PENDING:
            self.luigid.add_task(status=DONE, **options)  # the only way out of RUNNING
        # luigid ignores PENDING for a task that was lately DONE, and takes SUSPENDED to mean the same.
        status = SUSPENDED if node.status == PENDING else node.status
        self.luigid.add_task(status=status, expl=node.error and json.dumps(node.error), **options)
        if node.message and not (before and before.message == node.message):
            self.luigid.set_task_status_message(node.id, html.escape(node.message))  # the UI takes it as HTML
        if node.fraction != (before and before.fraction):
            self.luigid.set_task_progress_percentage(node.id, round(100 * (node.fraction or 0)))
        self._sent[node.id] = node


def web_ui_of(task: luigi.Task) -> WebUI | None:
    """That of the luigid which scheduled this running task, if one did."""
    reporter: Any = getattr(task.set_status_message, "__self__", None)
    if isinstance(scheduler := getattr(reporter, "_scheduler", None), RemoteScheduler):
        return WebUI(task, scheduler._url, reporter._worker_id)
    return None
