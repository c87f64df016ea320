"""NMF, Convex-NMF and tri-factorization as transformers. Rows are samples."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from matrixops.ingest import Reading
from matrixops.ingest.readers.arrays import Labelled
from pipelines.convex import ConvexNMFModel
from pipelines.estimators.base import Estimator, check_unmasked
from pipelines.export.tables import clusters
from pipelines.fit import CLUSTERING_TOL, TOL
from pipelines.nmf import NMFModel
from pipelines.tri import TriFactorizationModel
from tasks.engines.local import DEFAULT_MEMORY


class MatrixEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    def fit(self, X: Any, y: Any = None) -> Self:
        """X is an array, a sparse array or a data frame, whose labels become `ids_`."""
        values = self._validate(X, reset=True)
        self._fit(Labelled(values, _labels(X)), Reading(), values.dtype)
        loadings, self.components_ = self._parts(**self.factors_)
        self.labels_ = clusters(loadings).filled(-1)
        self.reconstruction_err_ = self.relative_error_ * math.sqrt(self._trained.matrix.squares)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The non-negative loadings that fit each row best. No row affects another's."""
        check_is_fitted(self)
        values = self._validate(X, reset=False)
        with self._scratch() as runner:
            new = self._trained.ingest(runner, values, Reading(), {1: (self._ids[1], "drop")})
            return self._trained.fold(runner, new, "folded").array(runner.store)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that these loadings stand for."""
        check_is_fitted(self)
        check_unmasked("X", X)
        return check_array(X, accept_sparse=True) @ self.components_

    def _validate(self, X: Any, reset: bool) -> Any:
        check_unmasked("X", X)
        # Ingest checks and converts the values, on its own copy, and names a faulty cell.
        return validate_data(self, X, reset=reset, accept_sparse=True, ensure_all_finite=False)

    def _parts(self, *args: Any, **factors: Any) -> tuple[np.ndarray, np.ndarray]:
        """The loadings of the fitted rows, and the components that they multiply."""
        raise NotImplementedError

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.positive_only = self.model_class.needs.nonnegative
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _labels(X: Any) -> dict[int, list[str]]:
    axes: list[Any] = X.axes if hasattr(X, "iloc") else [(), getattr(X, "columns", ())]
    numbered = [getattr(axis, "start", None) == 0 and axis.step == 1 for axis in axes]
    return {m: list(map(str, axis)) for m, axis in enumerate(axes) if len(axis) and not numbered[m]}


class NMF(MatrixEstimator):
    """X is about F G^T, with F and G non-negative. `components_` is G^T, and F's columns have mean 1.

    Parameters
    ----------
    n_components : the rank.
    init : "nndsvd", "random", or the folder of an earlier run.
    solver : "hals" or "mu". None is "hals", or "mu" for `loss="kl"`.
    loss : "frobenius" or "kl".
    l1, l2 : the weights of penalties that make the factors sparse, or small.
    max_iter, tol : the most iterations, and the relative change of the objective at which to stop.
    random_state : the seed of the start.
    dtype : None keeps float32 data in float32, and fits any other in float64.
    out : a run folder, which makes the fit resumable. With None, nothing is left on disk.
    memory, threads : as for the commands.
    """

    model_class = NMFModel

    def __init__(
        self,
        n_components: int = 10,
        *,
        init: Any = "nndsvd",
        solver: str | None = None,
        loss: str = "frobenius",
        l1: float = 0.0,
        l2: float = 0.0,
        max_iter: int = 200,
        tol: float = TOL,
        random_state: Any = 0,
        dtype: Any = None,
        out: Any = None,
        memory: str = DEFAULT_MEMORY,
        threads: int | None = None,
    ) -> None:
        self.n_components, self.init, self.solver, self.loss = n_components, init, solver, loss
        self.l1, self.l2, self.max_iter, self.tol, self.random_state = l1, l2, max_iter, tol, random_state
        self.dtype, self.out, self.memory, self.threads = dtype, out, memory, threads

    def _parts(self, F: np.ndarray, G: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return F, G.T


class ConvexNMF(MatrixEstimator):
    """Clusters rows, which may have either sign. `components_` holds the centroids: weighted means of rows.

    `init` is "kmeans", "random", or the folder of an earlier run. The other parameters are those of `NMF`.
    """

    model_class = ConvexNMFModel

    def __init__(
        self,
        n_components: int = 10,
        *,
        init: Any = "kmeans",
        max_iter: int = 200,
        tol: float = CLUSTERING_TOL,
        random_state: Any = 0,
        dtype: Any = None,
        out: Any = None,
        memory: str = DEFAULT_MEMORY,
        threads: int | None = None,
    ) -> None:
        self.n_components, self.init, self.max_iter, self.tol = n_components, init, max_iter, tol
        self.random_state, self.dtype = random_state, dtype
        self.out, self.memory, self.threads = out, memory, threads

    def _parts(self, W: np.ndarray, G: np.ndarray, F: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return G, F.T


class TriFactorization(MatrixEstimator):
    """Clusters rows and columns together, as X ~ F S G^T. `components_` is S G^T.

    `n_column_components` is the number of column clusters, by default `n_components`, and `column_labels_`
    holds each column's. The other parameters are those of `ConvexNMF`.
    """

    model_class = TriFactorizationModel

    def __init__(
        self,
        n_components: int = 10,
        *,
        n_column_components: int | None = None,
        init: Any = "kmeans",
        max_iter: int = 200,
        tol: float = CLUSTERING_TOL,
        random_state: Any = 0,
        dtype: Any = None,
        out: Any = None,
        memory: str = DEFAULT_MEMORY,
        threads: int | None = None,
    ) -> None:
        self.n_components, self.n_column_components, self.init = n_components, n_column_components, init
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state
        self.dtype, self.out, self.memory, self.threads = dtype, out, memory, threads

    def _parts(self, F: np.ndarray, S: np.ndarray, G: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return F, S.astype(G.dtype) @ G.T

    @property
    def column_labels_(self) -> np.ndarray:
        return clusters(self.factors_["G"]).filled(-1)
