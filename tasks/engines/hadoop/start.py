"""What a container runs, as `__main__.py` of the shipped code. It keeps compiled kernels on the node."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def share_kernels(folder: Path) -> None:
    """Processes take turns to compile, because numba's cache can mix up what two of them save at once."""
    os.environ["NUMBA_CACHE_DIR"] = str(folder)
    from numba.core import event

    turn = os.open(folder, os.O_RDONLY)

    class TakeTurn(event.Listener):
        def on_start(self, _: Any) -> None:
            fcntl.flock(turn, fcntl.LOCK_EX)

        def on_end(self, _: Any) -> None:
            """The code is saved after this, but within numba's own lock."""

    class EndTurn(event.Listener):
        depth = 0

        def on_start(self, _: Any) -> None:
            self.depth += 1

        def on_end(self, _: Any) -> None:
            self.depth -= 1
            if not self.depth:
                fcntl.flock(turn, fcntl.LOCK_UN)

    event.register("numba:compile", TakeTurn())
    event.register("numba:compiler_lock", EndTurn())


if __name__ == "__main__":
    # numba finds cached code by the source's path. The container's link is new each time; its target is not.
    sys.path[0] = os.path.realpath(sys.path[0])
    sys.dont_write_bytecode = True
    from matrixops.storage.local import private_folder

    # Streaming points TMPDIR into the container, which ends with the task.
    digest = os.path.basename(sys.path[0]).partition("-")[0]
    with suppress(OSError):  # with no safe place for them, each task compiles its own
        share_kernels(private_folder(f"kernels-{digest}", below="/tmp"))
    from tasks.engines.hadoop.worker import main

    status = main(sys.argv[1])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # unloading numba takes longer than many tasks
