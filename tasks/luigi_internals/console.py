"""Makes `luigi` behave like a command. Used only when one of our tasks is the one on the command line."""

import argparse
import gc
import logging
import os
import uuid
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import luigi
from luigi.cmdline_parser import CmdlineParser
from luigi.interface import _WorkerSchedulerFactory, core
from luigi.retcodes import retcode
from luigi.setup_logging import InterfaceLogging
from luigi.task_register import Register, TaskClassException

from matrixops.errors import explain
from tasks.luigi_internals.luigid import Impatient, UntilGranted, mark_of
from tasks.luigi_internals.processes import settle, stop_on_signals

log = logging.getLogger("factorflow")

SCHEDULER_OPTIONS = ("scheduler_host", "scheduler_port", "scheduler_url")


class Command(NamedTuple):
    """Each task carries this, because a process that Luigi spawns inherits nothing but the task."""

    task_id: str
    ours: tuple[type, ...]  # the kinds of task that tell their own failures
    pid: int
    parser: CmdlineParser


command: Command | None = None
parser = CmdlineParser.get_instance  # it returns None unless `luigi` is the program


def take_over(task: luigi.Task, ours: tuple[type, ...]) -> Command | None:
    """Make `task` the command if the command line names it. Returns the command, if there is one."""
    if not command and parser() and parser().known_args.root_task == task.task_family:
        # luigid would make this command wait minutes for a killed one with the same id.
        task.task_id += f"_{mark_of(task)}_{uuid.uuid4().hex[:6]}"
        _join(Command(task.task_id, ours, os.getpid(), parser()))
        _exit_on_failure()
        _default("core", "no_lock", "true")  # the run folder has a better lock than Luigi's
        _choose_scheduler(task.task_id)
    return command


def start_task(carried: Command | None) -> None:
    """Call at the start of run(), which may be in a process that Luigi has forked or spawned."""
    settle(os.getpid())
    if carried and not command:
        _join(carried)
        InterfaceLogging.setup(core())


def _join(joined: Command) -> None:
    global command
    command, CmdlineParser._instance = joined, joined.parser
    stop_on_signals(joined.pid)
    _quiet_logging(joined.ours)
    gc.freeze()  # the modules are never freed, so garbage collections need not scan them


def _choose_scheduler(task_id: str) -> None:
    if core().local_scheduler:
        return
    url = core().scheduler_url or f"http://{core().scheduler_host}:{core().scheduler_port}"
    is_named = any(map(_is_given, SCHEDULER_OPTIONS))
    if (Impatient(url, timeout=None) if is_named else Impatient(url)).answers():
        _WorkerSchedulerFactory.create_remote_scheduler = lambda _, url: UntilGranted(url, task_id)
    elif is_named:
        place = urlsplit(url).netloc.rpartition("@")[2]  # without a password
        raise SystemExit(f"error: No luigid answers at {place}. Start it, or add --local-scheduler.")
    else:
        _default("core", "local_scheduler", "true")


def _is_given(name: str) -> bool:
    config, dashed = luigi.configuration.get_config(), name.replace("_", "-")
    on_line = getattr(parser().known_args, f"core_{name}")
    return bool(on_line) or any(config.has_option("core", key) for key in (name, dashed, f"default-{dashed}"))


def _default(section: str, name: str, value: str) -> None:
    config = luigi.configuration.get_config()
    if not config.has_option(section, name):
        config.set(section, name, value)


def _exit_on_failure() -> None:
    """Luigi exits 0 when a task fails. It has read its codes by now, so we change its cached instance."""
    codes = retcode()
    for name in codes.get_param_names():
        if not getattr(codes, name) and not luigi.configuration.get_config().has_option("retcode", name):
            setattr(codes, name, 1)


def _quiet_logging(ours: tuple[type, ...]) -> None:
    def is_news(record: Any) -> bool:
        is_ours = any(isinstance(argument, ours) for argument in record.args or ())
        return not (is_ours and record.exc_info and explain(record.exc_info[1]))

    if not _is_given("log_level"):
        _default("core", "log_level", "WARNING")
    logging.getLogger("luigi-interface").addFilter(is_news)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def task_named(family: str) -> type:
    """The class that the command line would run for this name, or else the bare luigi.Task."""
    with suppress(TaskClassException):
        return Register.get_task_cls(family)
    return luigi.Task


class Once(luigi.OptionalParameter):
    """Refuses a second input, where Luigi would drop the first in silence. A later --out still wins."""

    def _parser_kwargs(self, name: str, *task: Any) -> dict[str, Any]:
        return super()._parser_kwargs(name, *task) | ({} if name == "out" else {"action": _StoreOnce})


class Appended(luigi.OptionalParameter):
    """Gets a list of all that the command line gave for it."""

    def _parser_kwargs(self, name: str, *task: Any) -> dict[str, Any]:
        return super()._parser_kwargs(name, *task) | {"action": "append"}

    def _warn_on_wrong_param_type(self, *_: Any) -> None:
        """It would warn of every tuple."""


class _StoreOnce(argparse.Action):
    def __call__(self, _: Any, given: Any, value: Any, option: str | None = None) -> None:
        if (first := getattr(given, self.dest)) not in (None, value):
            raise SystemExit(f"error: {option} is given twice, as {first} and as {value}. Give only one.")
        setattr(given, self.dest, value)
