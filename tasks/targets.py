"""The Luigi target for a path."""

import luigi

from matrixops.storage.paths import on_hdfs


def target(path: str) -> luigi.Target:
    if not on_hdfs(path):
        return luigi.LocalTarget(path)
    from tasks.hdfs import HdfsFolderTarget  # its clients are an optional extra

    return HdfsFolderTarget(path)
