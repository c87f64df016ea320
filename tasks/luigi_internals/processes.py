"""How a command's processes end. A run may be cut off anywhere, so none of this is needed for its safety."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from multiprocessing.util import Finalize

import luigi.worker

GRACE_SECONDS = 3.0  # for the clean-up, which may be stuck in a long call or have swallowed the interrupt
WATCH_SECONDS = 0.05


def stop_on_signals(command: int) -> None:
    """Ctrl-C and SIGTERM unwind the stack and end this process. The one with id `command` prints a line."""
    stopping = threading.Lock()

    def stop(number: int, _: object) -> None:
        if not stopping.acquire(blocking=False):  # the terminal and the parent both signal a fork
            return
        if os.getpid() == command:
            line = f"\nStopped by {signal.Signals(number).name}. The same command continues the run.\n"
            with suppress(OSError):  # Ctrl-C has also ended the reader of a pipe
                os.write(2, line.encode())
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # what follows would be tracebacks
        _end_by(number)
        raise KeyboardInterrupt  # the one exception that Luigi lets through

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, stop)


def _end_by(number: int) -> None:
    """Die of the signal once the forks have ended, so that a shell's loop stops too."""

    def die() -> None:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    Finalize(None, die, exitpriority=-100)  # unlike atexit, this also runs in a fork
    deadline = threading.Timer(GRACE_SECONDS, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()


@cache
def settle(pid: int) -> None:
    """Prepare a process that Luigi has started for a task. The cache makes this happen once for each id."""
    if isinstance(multiprocessing.current_process(), luigi.worker.TaskProcess):
        luigi.worker.fork_lock = threading.Lock()  # Luigi holds it as it forks, so a fork finds it locked
        threading.Thread(target=_die_with_parent, args=[os.getppid()], name="orphan", daemon=True).start()


def _die_with_parent(pid: int) -> None:
    """An orphan would keep the run's lock."""
    parent = multiprocessing.parent_process()
    # is_alive() watches a pipe that sibling forks also keep open, so the parent's id is checked too.
    while parent and parent.is_alive() and os.getppid() == pid:
        time.sleep(WATCH_SECONDS)
    os._exit(1)
