"""ImplicitALS, whose scores serve to rank. So it is scored by its lists."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from matrixops.ingest import Reading
from matrixops.ingest.readers import source_of
from pipelines.estimators.tensors import TensorEstimator
from pipelines.serving.reading import new_rows
from pipelines.serving.scores import held_out


class ListEstimator(TensorEstimator):
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X, y).transform(X) if y is None else self.fit(X, y).factors_["U"]

    def transform(self, X: Any) -> np.ndarray:
        """The row of U that fits each user in X, which is of the kind that fit(X) takes."""
        check_is_fitted(self)
        with self._in_python_terms(), self._session() as runner:
            new = new_rows(self._fitted, runner, source_of(X), Reading())
            return self._fitted.fold(runner, new).array(runner.store)

    def score(self, X: Any, y: Any = None) -> float:
        """The NDCG@10 on held-out entries, which are given as to fit()."""
        check_is_fitted(self)
        with self._in_python_terms(), self._session() as runner:
            self._restore_seen(runner.store)
            return held_out(self._fitted, runner, *self._input(X, y), top=10)["ndcg"]

    @property
    def components_(self) -> np.ndarray:
        return self.factors_["V"].T
