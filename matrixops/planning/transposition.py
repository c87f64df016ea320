"""The job that stores a blocked matrix by its columns."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from matrixops.job import Context
from matrixops.kernels.rows import Sparse, to_block
from matrixops.planning.evaluation import read
from matrixops.storage.blocks import Block


def split(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    (key,) = context.job.inputs
    rows, columns = context.arguments["rows"], context.arguments["columns"]
    X = read(context, key, index)
    turned = _csr(X, columns[-1]).T.tocsr() if isinstance(X, Sparse) else X.T
    for block, (start, stop) in enumerate(pairwise(columns)):
        part = turned[start:stop]
        record = Sparse(part.indptr, part.indices, part.data) if isinstance(X, Sparse) else part.copy()
        yield block, to_block(record) | {"width": np.array([rows[index + 1] - rows[index]])}


def join(context: Context, key: int, records: Iterable[Block]) -> None:
    from scipy import sparse

    parts = list(records)
    if "indptr" in parts[0]:
        pieces = [_csr(Sparse(p["indptr"], p["indices"], p["values"]), int(p["width"][0])) for p in parts]
        X = sparse.hstack(pieces, format="csr")
        block = to_block(Sparse(X.indptr.astype(np.int64), X.indices.astype(np.int32, copy=False), X.data))
    else:
        block = to_block(np.hstack([part["values"] for part in parts]))
    context.write(context.arguments["names"][context.arguments["writes"]], key, block)


def _csr(X: Sparse, width: int) -> Any:
    from scipy import sparse

    return sparse.csr_matrix((X.values, X.indices, X.indptr), shape=(len(X.indptr) - 1, width))
