"""What the estimators share: from parameters to a model, and a fit in memory or in a run folder."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar

from matrixops.budget import parse_size
from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest import Reading
from matrixops.phases import Limits
from matrixops.runs.folder import RunFolder
from matrixops.storage.paths import check_location, files_at, location
from matrixops.storage.scratch import ScratchStore
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from pipelines.fitting import Fitting
from pipelines.loading import answers, load, read_ids, read_summary, verify_result
from pipelines.model import Model, Setup, check_range
from pipelines.serving.trained import Trained, mode_ids
from tasks.engines.local import LocalEngine
from tasks.engines.session import Session

# The options that scikit-learn has its own names for.
RENAMED = {
    "rank": "n_components",
    "column_rank": "n_column_components",
    "iterations": "max_iter",
    "seed": "random_state",
    "data": "X",
}
WHOLE = ("n_components", "n_column_components", "max_iter", "threads", "blocks")

Result = tuple[dict[str, np.ndarray], dict[str, Any]]


class Estimator(BaseEstimator):
    """A subclass has a parameter for each field of its model. None stands for the model's default."""

    model_class: ClassVar[type[Model]]

    def _fit(self, source: Any, reading: Reading, dtype: Any) -> None:
        with self._in_python_terms():
            self._check_numbers()
            model, engine = self._model(dtype), self._engine()
            if self.out is None:
                self._fit_in_memory(engine, model, source, reading)
            else:
                self._fit_in_folder(engine, model, source, reading)
        if self.tol and not self.summary_["converged"]:
            message = f"{model.name} stopped at max_iter={self.max_iter}. Raise it for a closer fit."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _check_numbers(self) -> None:
        for name in WHOLE:
            if getattr(self, name, None) is not None:
                check_scalar(getattr(self, name), name, Integral)
        check_range("iterations", self.max_iter, 1)
        check_range("tol", self.tol, 0)

    def _model(self, dtype: Any) -> Model:
        names = [field.name for field in fields(self.model_class)]
        given = {name: plain(getattr(self, RENAMED.get(name, name), None)) for name in names}
        given["dtype"] = (
            np.dtype(self.dtype).name if self.dtype else "float32" if dtype == "float32" else None
        )
        if not isinstance(self.random_state, Integral):
            given["seed"] = int(check_random_state(self.random_state).randint(2**31))
        return self.model_class(**{k: v for k, v in given.items() if v is not None or k == "rank"})

    def _engine(self) -> LocalEngine:
        return LocalEngine.within(plain(self.threads), parse_size(str(self.memory)))

    def _run(self, runner: Session, model: Model, source: Any, reading: Reading, cut_for: int) -> Result:
        setup = Setup(source, reading, Limits(runner.memory), cut_for, float(self.tol))
        with Fitting(runner, model, setup) as fitting:
            state, summary = fitting.finish(fitting.advance(int(self.max_iter) * fitting.solver.steps))
            factors = {name: stored.array(fitting.work.store) for name, stored in state.factors.items()}
        return factors, summary | {"modes": state.modes}

    def _fit_in_memory(self, engine: LocalEngine, model: Model, source: Any, reading: Reading) -> None:
        if model.is_given and not files_at(path := location(model.init)).exists(path):
            raise Refusal(f"--init is {', '.join(model.starts)} or a folder that exists, not {model.init}.")
        with ScratchStore(engine.memory // 2) as store:
            result = self._run(Session(store, engine), model, source, reading, engine.memory)
            self._keep(store, model, *result)

    def _fit_in_folder(self, engine: LocalEngine, model: Model, source: Any, reading: Reading) -> None:
        folder = RunFolder(check_location("out", location(self.out)))
        runner = Session(folder.store, engine)
        with folder.claim(model.identity(source, reading), engine.memory) as cut_for:
            folder.repairing(
                lambda: self._result(folder.store) or self._run(runner, model, source, reading, cut_for)
            )
            fitted = load(folder.path)
            self._keep(folder.store, model, {k: v.copy() for k, v in fitted.factors.items()}, fitted.summary)

    def _result(self, store: FileStore) -> dict[str, Any] | None:
        with suppress(DamagedBlock):
            if (summary := read_summary(store)) and answers(summary, self.max_iter, self.tol):
                verify_result(store, summary)
                return summary
        return None

    def _keep(self, store: Store, model: Model, factors: dict[str, np.ndarray], summary: Any) -> None:
        self._trained = Trained.of(store, model, factors, summary)
        self._ids = mode_ids(store, summary)
        self.factors_, self.summary_ = factors, summary
        self.ids_ = {name: np.arange(len(factor)) for name, factor in factors.items()}
        self.ids_ |= read_ids(store, summary["modes"])
        self.n_components_, self.n_iter_ = model.rank, summary["iterations"]
        self.history_, self.relative_error_ = summary["history"], summary["relative_error"]

    @contextmanager
    def _scratch(self) -> Iterator[Session]:
        with self._in_python_terms():
            engine = self._engine()
            with ScratchStore(engine.memory // 2) as store:
                yield Session(store, engine)

    @contextmanager
    def _in_python_terms(self) -> Iterator[None]:
        """A refusal names options, which here are parameters."""
        try:
            yield
        except Refusal as refusal:
            message = re.sub(
                r"(--format(?= table)|--[a-z-]*columns(?= \S+,\S)) (\S*\w)", r'\1="\2"', str(refusal)
            )
            message = re.sub(r"(?<!\S)--([a-z][a-z0-9-]*)", _parameter, message)
            if "takes no negative values" in message:  # scikit-learn's checks look for these words
                message = f"Negative values in data. {message}"
            raise Refusal(message) from None


def _parameter(option: re.Match[str]) -> str:
    name = option[1].replace("-", "_")
    return RENAMED.get(name, name)


def check_unmasked(name: str, array: Any) -> None:
    """Converting a masked array would bring back the values under its mask."""
    if np.ma.isMaskedArray(array) and (count := np.ma.count_masked(array)):
        raise Refusal(
            f"{name} has {count:,} masked cells. Fill them or leave them out: "
            "only FlexiFaCT's fit(X) takes them as missing."
        )


def plain(value: Any) -> Any:
    """As JSON can hold it. A grid search hands out NumPy's numbers."""
    if isinstance(value, os.PathLike):
        return location(value)
    return value.item() if isinstance(value, np.generic) else value
