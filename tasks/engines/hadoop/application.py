"""One run of Hadoop's client, and the YARN application that it starts."""

import multiprocessing
import os
import queue
import re
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from matrixops.errors import Failure
from tasks.engines.session import Monitor

# The class behind `yarn application -kill`. `hadoop` can run it, so no `yarn` command is needed.
KILL = ("org.apache.hadoop.yarn.client.cli.ApplicationCLI", "application", "-kill")
KILL_SECONDS = 30
POLL_SECONDS = 0.5
UNREACHABLE_TRIES = 3

# This script outlives the driver and kills the client and the application, even after a SIGKILL.
GUARD = """
trap '' INT TERM HUP
client=$1 application=
shift
while read -r line; do application=$line; done
[ "$application" = finished ] && exit
kill -s KILL -- "-$client"
[ -z "$application" ] || exec "$@" "$application"
"""


def kill(hadoop: list[str], application: str) -> None:
    with suppress(subprocess.TimeoutExpired):
        subprocess.run([*hadoop, *KILL, application], capture_output=True, timeout=KILL_SECONDS)


class Application:
    def __init__(self, hadoop: list[str], monitor: Monitor, has_reducers: bool) -> None:
        self.hadoop, self.monitor, self.has_reducers = hadoop, monitor, has_reducers
        self.id: str | None = None
        self.log: list[str] = []

    def run(self, arguments: list[str], on_id: Callable[[], None], check: Callable[[], None]) -> bool:
        """Whether it succeeded. `check` is called as it runs; whatever is raised kills it."""
        client = subprocess.Popen(
            [*self.hadoop, *arguments],
            env=os.environ | {"HADOOP_ROOT_LOGGER": "INFO,console"},  # we follow the job by its log
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        guard = subprocess.Popen(
            ["sh", "-c", GUARD, "guard", str(client.pid), *self.hadoop, *KILL],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        assert client.stdout and guard.stdin

        def announce(application: str) -> None:
            print(application, file=guard.stdin, flush=True)
            on_id()

        try:
            self._follow(client.stdout, announce, check)
            # If the client ended in any other way, the application may still be running.
            if client.wait() == 0 or self.find(r"Job \S+ (failed) with state"):
                print("finished", file=guard.stdin)
        finally:
            guard.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                guard.wait(KILL_SECONDS)
            guard.kill()
            client.wait()
        return client.returncode == 0

    def _follow(self, output: IO[str], announce: Callable[[str], None], check: Callable[[], None]) -> None:
        lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=_pump, args=(output, lines), daemon=True).start()
        while True:
            try:
                line = lines.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if (parent := multiprocessing.parent_process()) and not parent.is_alive():
                    raise Failure("The run that started this job has gone.") from None
                check()
                continue
            if line is None:
                return
            self._hear(line.rstrip(), announce)

    def _hear(self, line: str, announce: Callable[[str], None]) -> None:
        self.log.append(line)
        # The first mention of the id comes before the submission.
        if not self.id and (match := re.search(r"\b(?:job|application)(_\d+_\d+)", line)):
            self.id = f"application{match[1]}"
            announce(self.id)
        if match := re.search(r"The url to track the job: (\S+)", line):
            self.monitor.link(match[1])
        if match := re.search(r" map (\d+)% reduce (\d+)%", line):
            maps, reduces = int(match[1]) / 100, int(match[2]) / 100
            self.monitor.progress((maps + reduces) / 2 if self.has_reducers else maps)
        # Left alone, the client would try for a quarter of an hour.
        match = re.search(r"Retrying connect to server: (\S+)\. Already tried (\d+)", line)
        if match and not self.id and int(match[2]) >= UNREACHABLE_TRIES:
            raise Failure(f"No ResourceManager answers at {match[1]}. Start YARN, or use --engine local.")

    def find(self, pattern: str) -> str | None:
        """The group of the pattern's last match in the log."""
        return next((match[1] for line in reversed(self.log) if (match := re.search(pattern, line))), None)

    def complaints(self) -> str:
        """The log's own account of a failure, without Java's stacks."""
        telling = r"Error|ERROR|Exception|Caused by|failed|Killed|beyond"
        lines = [
            re.sub(r"^\d\S+ \S* ?[A-Z]+ \S+: ", "", line) for line in self.log if re.search(telling, line)
        ]
        lines = [line.strip()[:400] for line in lines if not re.match(r"\s+at |\s.*=\d+$|Task Id", line)]
        return "\n".join(list(dict.fromkeys(lines or self.log))[-8:])


def _pump(output: IO[str], lines: "queue.SimpleQueue[str | None]") -> None:
    with output:
        for line in output:
            lines.put(line)
    lines.put(None)
