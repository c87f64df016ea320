"""NMF, Convex-NMF and tri-factorization as transformers. Rows are samples."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from matrixops.errors import Refusal
from matrixops.ingest import Reading
from matrixops.ingest.readers.arrays import Labelled
from pipelines.estimators.base import Estimator, check_unmasked
from pipelines.results.labels import clusters
from pipelines.serving.frames import frame_of


class MatrixEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    def fit(self, X: Any, y: Any = None, feature_names: Any = None) -> Self:
        """X is an array, a sparse array or a data frame, whose labels become `ids_`.

        `feature_names` are the labels of its columns, or the vectorizer that made it.
        """
        values, labels = self._validate(X, reset=True), _labels(X)
        self._columns = _columns(X)
        if feature_names is not None:
            names = getattr(feature_names, "get_feature_names_out", lambda: feature_names)()
            labels[1] = list(map(str, names))
            if len(labels[1]) != values.shape[1]:
                raise Refusal(f"X has {values.shape[1]:,} columns, and feature_names {len(labels[1]):,}.")
        self._fit(Labelled(values, labels), Reading(), values.dtype)
        self.components_, self.labels_ = self._basis().T, self._labels_from(0)
        self.reconstruction_err_ = self.relative_error_ * math.sqrt(self._fitted.matrix.squares)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The non-negative loadings that fit each row best. No row affects another's."""
        check_is_fitted(self)
        values = self._validate(X, reset=False)
        if self._columns and _columns(X) not in ([], self._columns):  # scikit-learn checks only strings
            raise Refusal(
                f"X has other columns than in fit, or in another order: {', '.join(self._columns[:5])}..."
            )
        with self._in_python_terms(), self._session() as runner:
            new = self._fitted.ingest(runner, values, Reading(), {1: (self._fitted.mode_ids[1], "drop")})
            return self._fitted.fold(runner, new).array(runner.store)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's cluster: its largest loading, or -1 if it has none."""
        return clusters(np.asarray(self.transform(X)), self.summary_).filled(-1)

    def fit_predict(self, X: Any, y: Any = None, **given: Any) -> np.ndarray:
        return self.fit(X, y, **given).labels_

    def frame(self, factor: str) -> Any:
        """A factor as a pandas frame, with the ids as its index."""
        check_is_fitted(self)
        return frame_of(self._fitted, factor)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that these loadings stand for."""
        check_is_fitted(self)
        check_unmasked("X", X)
        return check_array(X, accept_sparse=True) @ self.components_

    def _validate(self, X: Any, reset: bool) -> Any:
        if not self._takes_gaps():
            check_unmasked("X", X)
        elif np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(np.result_type(X, np.float32)), np.nan)
        # Ingest checks and converts the values, on its own copy, and names a faulty cell.
        return validate_data(self, X, reset=reset, accept_sparse=True, ensure_all_finite=False)

    @property
    def column_labels_(self) -> np.ndarray:
        """Of a model that clusters the columns too."""
        if len(self.model_class.memberships) < 2:
            raise AttributeError(f"{type(self).__name__} does not cluster the columns.")
        return self._labels_from(1)

    def _labels_from(self, which: int) -> np.ndarray:
        return clusters(self.factors_[self.model_class.memberships[which]], self.summary_).filled(-1)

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
        tags.input_tags.allow_nan = self._takes_gaps()
        tags.input_tags.positive_only = self.model_class.needs.nonnegative
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _columns(X: Any) -> list[str]:
    return list(map(str, getattr(X, "columns", ())))


def _labels(X: Any) -> dict[int, list[str]]:
    axes: list[Any] = X.axes if hasattr(X, "iloc") else [(), getattr(X, "columns", ())]
    numbered = [getattr(axis, "start", None) == 0 and axis.step == 1 for axis in axes]
    return {m: list(map(str, axis)) for m, axis in enumerate(axes) if len(axis) and not numbered[m]}
