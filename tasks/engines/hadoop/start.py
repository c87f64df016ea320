"""What a container runs, as `__main__.py` of the shipped code."""

import os
import sys
from contextlib import suppress

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    from matrixops.storage.local import private_folder

    # Kernels should outlast the task, but Streaming points TMPDIR into the container, which does not.
    with suppress(OSError):
        os.environ["NUMBA_CACHE_DIR"] = str(private_folder("kernels", below="/tmp"))
    from tasks.engines.hadoop.worker import main

    status = main(sys.argv[1])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # unloading numba takes longer than many tasks
