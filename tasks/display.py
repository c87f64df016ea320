"""Shows a running task, its stages and its jobs in luigid's web UI.

The fit only changes nodes in memory, and a thread copies the changes to luigid. So luigid may be slow,
gone or restarted. A job keeps its node from one iteration to the next, and from one command to the next.
"""

import re
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import luigi
from luigi.task_status import DONE, FAILED, PENDING, RUNNING

from matrixops.job import Job
from matrixops.store import FileStore
from tasks.engines.session import Monitor
from tasks.luigi_internals.luigid import Node, WebUI, digest, mark_of, web_ui_of

REFRESH_SECONDS = 0.5
LONGEST_LABEL = 28  # in a node's name, which is all that the graph prints


def short_label(job: Job, stage: str) -> str:
    """The label if it can be read at a glance, or else the factors that it names, or else its stage."""
    if len(job.label) <= LONGEST_LABEL and not re.search(r"\.|\(\(", job.label):
        # The graph would print &lt;, and the task list's filter takes ^ as a pattern.
        return job.label.replace("<", "⟨").replace(">", "⟩").replace("^T", "ᵀ")
    outputs = re.sub("<.*?>", "", job.label).split(", ")
    return ", ".join(filter(re.compile("[A-Z][A-Za-z0-9]*").fullmatch, outputs)) or stage.lower()


class Display(Monitor):
    """The state of a task and its jobs. This base class sends it nowhere."""

    is_watched = False

    def __init__(self, task: luigi.Task, stages: Sequence[str] = ()) -> None:
        self.task, self.stages, self.stage, self._workers = task, stages, "", ""
        self.out, self.mark, self.is_claimed = str(getattr(task, "out", "")), mark_of(task), False
        self.root = Node(task.task_id, task.task_family, task.to_str_params(), RUNNING)
        self.nodes: dict[str, tuple[str, Node]] = {}  # each job's stage and node, in order of appearance
        self._folders: dict[str, str] = {}  # the folder of each node's latest job
        self._ids: dict[str, str] = {}  # the reverse

    def show(self, message: str, fraction: float | None) -> None:
        self.root = replace(self.root, message=message + self._workers, fraction=fraction)

    def link(self, url: str) -> None:
        self.root = replace(self.root, link=url)

    def workers(self, count: int) -> None:
        self._workers = f", on {count} worker{'s' * (count > 1)}"

    def claim(self) -> None:
        """The task holds its folder's lock, so whatever else luigid shows as work there has ended."""
        if not self.is_claimed:
            self.stage, self.is_claimed = next(iter(self.stages), ""), True
            self.show("working", None)

    def enter(self, stage: str) -> None:
        if stage in self.stages:
            self.stage = stage

    def plan(self, jobs: Sequence[Job], store: FileStore, done: set[str]) -> None:
        """Put these jobs below the current stage."""
        repeats: Counter[tuple[str, str]] = Counter()
        ids = []
        for job in jobs:
            repeats[job.kind, job.label] += 1
            ids.append(self._id(self.stage, job.kind, job.label, repeats[job.kind, job.label]))
            self._folders[ids[-1]] = store.path(job.folder)
        self._ids = {folder: key for key, folder in self._folders.items()}
        numbers = {key: number for number, key in enumerate(self._folders)}

        for key, job in zip(ids, jobs, strict=True):
            read = {self._ids.get(store.path(folder)) for folder in job.inputs.values()}
            # Edges go only to earlier nodes. Iterations share nodes, so others would make a cycle.
            earlier = tuple(sorted(other for other in read if other and numbers[other] < numbers[key]))
            name = ": ".join(filter(None, [job.kind, short_label(job, self.stage)]))
            details = {} if "..." in job.label else {"computes": job.label}
            status = DONE if job.folder in done else PENDING
            self.nodes[key] = self.stage, self._node(key, name, status, earlier, **details)

    def update(self, folder: str, **changes: Any) -> None:
        """Change the node of the job that writes `folder`."""
        stage, node = self.nodes[self._ids[folder]]
        self.nodes[node.id] = stage, replace(node, message=self.root.message, **changes)
        if "link" in changes:
            self.root = replace(self.root, link=changes["link"])

    def close(self, error: str | None, is_reported: bool) -> None:
        """Luigi itself reports how the task ended, unless it was interrupted."""

    def _id(self, *key: object) -> str:
        return f"factorflow-{self.mark}-{digest(repr(key))}"

    def _node(self, key: str, name: str, status: str, deps: tuple[str, ...], **details: str) -> Node:
        return Node(key, f"factorflow.{name}", {"out": self.out, **details}, status, deps)


class LuigidDisplay(Display):
    is_watched = True

    def __init__(self, task: luigi.Task, stages: Sequence[str], ui: WebUI) -> None:
        super().__init__(task, stages)
        self.ui = ui
        self.own_deps = tuple(dep.task_id for dep in task.deps())
        self.root = replace(self.root, deps=self.own_deps, message="starting")
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="display", daemon=True)
        self._thread.start()

    def close(self, error: str | None, is_reported: bool) -> None:
        self._closed.set()
        self._thread.join()
        root, nodes = self._graph()
        if not error:
            root, nodes = replace(root, fraction=1), [replace(node, status=DONE) for node in nodes]
        else:
            hint = f"{error}\n\nTo go on, use the command in the row of {root.family}, not the one below."
            nodes = [replace(n, status=FAILED, error=hint) if n.status == RUNNING else n for n in nodes]
        if not is_reported:
            root = replace(root, status=FAILED, error=error)
        if error and self.ui.retries:  # the retry would wait for our nodes, which nobody runs
            root = replace(root, deps=self.own_deps)
        self.ui.draw(root, nodes, self.is_claimed)

    def _keep_up(self) -> None:
        while not self._closed.wait(REFRESH_SECONDS):
            self.ui.draw(*self._graph(), self.is_claimed)

    def _graph(self) -> tuple[Node, list[Node]]:
        """The task needs its last stage. A stage needs the one before it, and the last of its own jobs."""
        root, current, jobs = self.root, self.stage, list(self.nodes.values())  # the fit goes on meanwhile
        nodes, before = [node for _, node in jobs], tuple[str, ...]()

        def last_jobs(stage: str) -> tuple[str, ...]:
            own = [node for its, node in jobs if its == stage]
            return tuple(sorted({node.id for node in own} - {dep for node in own for dep in node.deps}))

        for number, stage in enumerate(self.stages if current else ()):
            status = RUNNING if stage == current else DONE if number < self.stages.index(current) else PENDING
            nodes.append(self._node(self._id(stage), stage, status, before + last_jobs(stage)))
            before = (nodes[-1].id,)
        return replace(root, deps=self.own_deps + before + last_jobs("")), nodes


def display_for(task: luigi.Task, stages: Sequence[str]) -> Display:
    return LuigidDisplay(task, stages, ui) if (ui := web_ui_of(task)) else Display(task, stages)
