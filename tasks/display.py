"""Shows a running task and its jobs in luigid's web UI.

The fit only changes nodes in memory, and a thread copies the changes to luigid. So luigid may be slow,
gone or restarted. A job keeps its node from one iteration to the next, so the UI does not fill up.
"""

import threading
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import luigi
from luigi.task_status import DONE, FAILED, PENDING, RUNNING

from matrixops.job import Job
from matrixops.store import FileStore
from tasks.engines.session import Monitor
from tasks.luigi_internals.luigid import Node, WebUI, web_ui_of

REFRESH_SECONDS = 0.5
LONGEST_LABEL = 24  # in a node's name, which is all that the graph prints


def _name(job: Job) -> str:
    label = job.label.replace("<", "⟨").replace(">", "⟩")  # the graph would print &lt;
    return f"factorflow.{job.kind}: {label}" if len(label) <= LONGEST_LABEL else f"factorflow.{job.kind}"


class Display(Monitor):
    """The state of a task and its jobs. This base class sends it nowhere."""

    def __init__(self, task: luigi.Task) -> None:
        self.task, self._workers = task, ""
        self.name = f"factorflow-{uuid.uuid4().hex[:8]}"
        self.own_deps: tuple[str, ...] = ()
        self.root = Node(task.task_id, task.task_family, task.to_str_params(), RUNNING)
        self.nodes: dict[object, Node] = {}  # in order of first appearance
        self._folders: dict[object, str] = {}  # the folder of each node's latest job
        self._keys: dict[str, object] = {}  # the reverse

    def show(self, message: str, fraction: float | None) -> None:
        self.root = replace(self.root, message=message + self._workers, fraction=fraction)

    def link(self, url: str) -> None:
        self.root = replace(self.root, link=url)

    def workers(self, count: int) -> None:
        self._workers = f", on {count} worker{'s' * (count > 1)}"

    def plan(self, jobs: Sequence[Job], store: FileStore, done: set[str]) -> None:
        """Put these jobs below the task, in the place of those before."""
        repeats: Counter[tuple[str, str]] = Counter()
        keys = []
        for job in jobs:
            repeats[job.kind, job.label] += 1
            keys.append((job.kind, job.label, repeats[job.kind, job.label]))
            self._folders[keys[-1]] = store.path(job.folder)
        self._keys = {folder: key for key, folder in self._folders.items()}
        numbers = {key: number for number, key in enumerate(self._folders)}

        for key, job in zip(keys, jobs, strict=True):
            read = {self._keys.get(store.path(folder)) for folder in job.inputs.values()}
            # Edges go only to earlier nodes. Iterations share nodes, so others would make a cycle.
            earlier = sorted(numbers[other] for other in read if other and numbers[other] < numbers[key])
            self.nodes[key] = Node(
                f"{self.name}-{numbers[key]}",
                _name(job),
                {"computes": job.label, "run": store.root},
                DONE if job.folder in done else PENDING,
                tuple(f"{self.name}-{number}" for number in earlier),
            )
        needed = {dep for key in keys for dep in self.nodes[key].deps}
        last = [self.nodes[key].id for key in keys if self.nodes[key].id not in needed]
        self.root = replace(self.root, deps=(*self.own_deps, *last))

    def update(self, folder: str, **changes: Any) -> None:
        """Change the node of the job that writes `folder`."""
        key = self._keys[folder]
        self.nodes[key] = replace(self.nodes[key], message=self.root.message, **changes)
        if "link" in changes:
            self.root = replace(self.root, link=changes["link"])

    def close(self, error: str | None, is_reported: bool) -> None:
        """Luigi itself reports how the task ended, unless it was interrupted."""


class LuigidDisplay(Display):
    def __init__(self, task: luigi.Task, ui: WebUI) -> None:
        super().__init__(task)
        self.ui = ui
        self.own_deps = tuple(dep.task_id for dep in task.deps())
        self.root = replace(self.root, deps=self.own_deps, message="starting")
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="display", daemon=True)
        self._thread.start()

    def close(self, error: str | None, is_reported: bool) -> None:
        self._closed.set()
        self._thread.join()
        for key, node in self.nodes.items():
            if node.status == RUNNING:
                self.nodes[key] = replace(node, status=FAILED, error=error)
        if not is_reported:
            self.root = replace(self.root, status=FAILED, error=error)
        if error and self.ui.retries:  # the retry would wait for our nodes, which nobody runs
            self.root = replace(self.root, deps=self.own_deps)
        self.ui.draw(self.root, self.nodes.values(), self.name)

    def _keep_up(self) -> None:
        while not self._closed.wait(REFRESH_SECONDS):
            self.ui.draw(self.root, self.nodes.values(), self.name)


def display_for(task: luigi.Task) -> Display:
    return LuigidDisplay(task, ui) if (ui := web_ui_of(task)) else Display(task)
