"""The [hadoop] section of luigi.cfg, under Luigi's own names where it has them."""

import glob
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import luigi

from matrixops.errors import Refusal
from matrixops.storage.paths import location, on_hdfs

# Below the installation: Apache's layout, then that of Bigtop and the distributions built on it.
STREAMING_JARS = (
    "share/hadoop/tools/lib/hadoop-streaming-*.jar",
    "../hadoop-mapreduce/hadoop-streaming*.jar",
)
ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip")  # what YARN unpacks
ENVIRONMENT = "environment"  # where it does so, in a container


@dataclass(frozen=True)
class Settings:
    command: list[str]
    streaming_jar: str
    python: str
    environment: str | None
    pool: str | None
    code_folder: str | None
    maps: int | None
    reducers: int | None
    attempts: int
    resident: bool
    workers: int | None
    worker_threads: int | None
    driver_host: str | None
    driver_port: int | None
    properties: dict[str, str]

    @classmethod
    def read(cls) -> Self:
        command = _command(_text("command") or "hadoop")
        environment = _environment(_text("environment"))
        python = f"{ENVIRONMENT}/bin/python" if environment else sys.executable
        if (code_folder := _text("code_folder")) and not on_hdfs(code_folder):
            raise Refusal(f"[hadoop] code_folder must be an hdfs:// URL, not {code_folder}.")
        return cls(
            command=command,
            streaming_jar=_streaming_jar(_text("streaming_jar"), command[0]),
            python=_text("python_executable") or python,
            environment=environment,
            pool=_text("pool"),
            code_folder=code_folder and location(code_folder),
            maps=_count("maps"),
            reducers=_count("reducers"),
            attempts=_count("attempts") or 3,
            resident=_switch("resident", True),
            workers=_count("workers"),
            worker_threads=_count("worker_threads"),
            driver_host=_text("driver_host"),
            driver_port=_count("driver_port"),
            properties=_properties(_text("properties") or ""),
        )


def _text(name: str) -> str | None:
    return luigi.configuration.get_config().get("hadoop", name, "").strip() or None


def _switch(name: str, default: bool) -> bool:
    if (text := (_text(name) or str(default)).lower()) not in ("true", "false"):
        raise Refusal(f"[hadoop] {name} takes true or false, not {text!r}.")
    return text == "true"


def _count(name: str) -> int | None:
    if (text := _text(name)) and not (text.isdecimal() and int(text)):
        raise Refusal(f"[hadoop] {name} takes a whole number from 1, not {text!r}.")
    return int(text) if text else None


def _command(text: str) -> list[str]:
    program, *options = shlex.split(text)
    home = os.environ.get("HADOOP_HOME")
    found = shutil.which(os.path.expanduser(program)) or (home and shutil.which(program, path=f"{home}/bin"))
    if not found:
        raise Refusal(
            f"The command {program} was not found. "
            "Put it on PATH, set [hadoop] command in luigi.cfg, or use --engine local."
        )
    return [found, *options]


def _streaming_jar(given: str | None, program: str) -> str:
    if given:
        if not os.path.isfile(location(given)):
            raise Refusal(f"[hadoop] streaming_jar {given} does not exist.")
        return location(given)
    homes = [Path(program).resolve().parent.parent, *map(os.getenv, ("HADOOP_HOME", "HADOOP_MAPRED_HOME"))]
    for home in filter(None, [*homes, "/usr/lib/hadoop"]):
        for pattern in STREAMING_JARS:
            if found := glob.glob(pattern, root_dir=home):
                return os.path.join(home, max(found))
    raise Refusal(
        f"No hadoop-streaming jar was found beside {program}. Set [hadoop] streaming_jar in luigi.cfg."
    )


def _environment(given: str | None) -> str | None:
    if given and not given.endswith(ARCHIVES):
        raise Refusal(f"[hadoop] environment {given} must end in one of {', '.join(ARCHIVES)}.")
    return given and location(given)


def _properties(text: str) -> dict[str, str]:
    """One option with a line for each, because Luigi would put the names of a section in lower case."""
    lines = [line.partition("=") for line in text.splitlines() if line.strip()]
    if wrong := [name for name, sign, _ in lines if not sign]:
        raise Refusal(f"[hadoop] properties takes one NAME=VALUE on each line, not {wrong[0]!r}.")
    return {name.strip(): value.strip() for name, _, value in lines}
