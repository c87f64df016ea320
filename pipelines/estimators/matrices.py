"""NMF, Convex-NMF and tri-factorization as transformers. Rows are samples."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from matrixops.ingest import Reading
from matrixops.ingest.readers.arrays import Labelled
from pipelines.estimators.base import Estimator, check_unmasked
from pipelines.results.export.tables import clusters


class MatrixEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    def fit(self, X: Any, y: Any = None) -> Self:
        """X is an array, a sparse array or a data frame, whose labels become `ids_`."""
        values = self._validate(X, reset=True)
        self._fit(Labelled(values, _labels(X)), Reading(), values.dtype)
        self.components_, self.labels_ = self._basis().T, self._labels_from(0)
        self.reconstruction_err_ = self.relative_error_ * math.sqrt(self._fitted.matrix.squares)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The non-negative loadings that fit each row best. No row affects another's."""
        check_is_fitted(self)
        values = self._validate(X, reset=False)
        with self._in_python_terms(), self._session() as runner:
            new = self._fitted.ingest(runner, values, Reading(), {1: (self._fitted.mode_ids[1], "drop")})
            return self._fitted.fold(runner, new).array(runner.store)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that these loadings stand for."""
        check_is_fitted(self)
        check_unmasked("X", X)
        return check_array(X, accept_sparse=True) @ self.components_

    def _validate(self, X: Any, reset: bool) -> Any:
        check_unmasked("X", X)
        # Ingest checks and converts the values, on its own copy, and names a faulty cell.
        return validate_data(self, X, reset=reset, accept_sparse=True, ensure_all_finite=False)

    @property
    def column_labels_(self) -> np.ndarray:
        """Of a model that clusters the columns too."""
        if len(self.model_class.memberships) < 2:
            raise AttributeError(f"{type(self).__name__} does not cluster the columns.")
        return self._labels_from(1)

    def _labels_from(self, which: int) -> np.ndarray:
        return clusters(self.factors_[self.model_class.memberships[which]]).filled(-1)

    def _basis(self) -> np.ndarray:
        fitted = self._fitted
        (basis,) = fitted.model.bases(fitted.solution)
        if basis.kind == "input":
            return fitted.factors[basis.symbol]
        with self._session() as session:
            return fitted.compute(session, {"basis": basis}, "basis")["basis"].array(session.store)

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
