"""What the estimators share: parameters made from a model's options, and a fit in memory or in a folder."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from inspect import Parameter, Signature
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar

from matrixops.budget import Budget, parse_size
from matrixops.errors import Refusal
from matrixops.ingest import Reading
from matrixops.phases import Limits
from matrixops.runs.folder import RunFolder
from matrixops.runs.identity import edition_of
from matrixops.storage.paths import check_location, location
from matrixops.storage.scratch import ScratchStore
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from pipelines.fitting.driver import drive
from pipelines.fitting.goals import WholeFit, check_stopping
from pipelines.fitting.loop import Fitting
from pipelines.fitting.solver import Setup
from pipelines.fitting.starts import check_given
from pipelines.models.base import ITERATIONS, TOL_HELP, Model
from pipelines.models.options import Option, each_of, options_of
from pipelines.results.fitted import Fitted
from pipelines.results.loading import load
from pipelines.summary import shortcoming
from tasks.engines.local import DEFAULT_MEMORY, LocalEngine
from tasks.engines.session import Session

# The options that scikit-learn has its own names for.
RENAMED = {
    "rank": "n_components",
    "column_rank": "n_column_components",
    "iterations": "max_iter",
    "seed": "random_state",
    "data": "X",
}


class Estimator(BaseEstimator):
    """A subclass that names a `model_class` gets a parameter for each of its options."""

    model_class: ClassVar[type[Model]]
    further: ClassVar[dict[str, Option]] = {}  # parameters that are not the model's

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "model_class" not in vars(cls):
            return
        parameters = cls._parameters()
        signature = Signature(
            [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
            + [
                Parameter(
                    name, Parameter.KEYWORD_ONLY if n else Parameter.POSITIONAL_OR_KEYWORD, default=o.default
                )
                for n, (name, o) in enumerate(parameters.items())
            ]
        )

        def construct(self: Any, *args: Any, **kwargs: Any) -> None:
            given = signature.bind(self, *args, **kwargs).arguments
            vars(self).update({name: given.get(name, option.default) for name, option in parameters.items()})

        construct.__signature__ = signature  # type: ignore[attr-defined]  # for scikit-learn and help()
        cls.__init__ = construct  # type: ignore[method-assign]
        listing = "".join(f"{name}\n    {option.help}\n" for name, option in parameters.items())
        cls.__doc__ = f"{cls.model_class.__doc__}\n\nParameters\n----------\n{listing}"

    @classmethod
    def _parameters(cls) -> dict[str, Option]:
        model = cls.model_class
        found = {
            name: replace(
                option, help=model.help(name, None), default=None if option.default == "" else option.default
            )
            for name, option in options_of(model).items()
            if option.in_estimator
        }
        found |= cls.further | {
            "rank": replace(found["rank"], default=10),
            "seed": Option("of the start; None draws one", default=0),
            "dtype": Option(f"None is float32 for float32 data, and otherwise {found['dtype'].default}"),
            "iterations": Option("the upper limit of the iterations", default=ITERATIONS, type=int),
            "tol": Option(TOL_HELP, default=model.tol),
            "out": Option("a run folder, which makes the fit resumable; None leaves nothing on disk"),
            "memory": Option("the budget, such as 1GB", default=DEFAULT_MEMORY),
            "threads": Option("None is the usable cores", type=int),
        }
        return {RENAMED.get(name, name): option for name, option in found.items()}

    def _fit(self, source: Any, reading: Reading, dtype: Any) -> None:
        with self._in_python_terms():
            for name, option in self._parameters().items():
                if option.type is int and getattr(self, name) is not None:
                    check_scalar(getattr(self, name), name, Integral)
            check_stopping(self.max_iter, self.tol)
            out = None if self.out is None else check_location("out", self.out)
            model = self._model(dtype, out)
            if out:
                goal = WholeFit(
                    out, model, source, reading, iterations=int(self.max_iter), tol=float(self.tol)
                )
                drive(goal, self._engine().session)
                fitted = load(out)
                factors = {name: factor.copy() for name, factor in fitted.factors.items()}
                self._keep(FileStore(out), replace(fitted, factors=factors, origin=model))
            else:
                self._fit_in_memory(model, source, reading)
        if self.tol and not self.summary_["converged"]:
            message = f"{model.name} stopped at max_iter={self.max_iter}. Raise it for a closer fit."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if message := shortcoming(self.summary_):
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _model(self, dtype: Any, out: str | None) -> Model:
        """A parameter at its default counts as left out, so that a run keeps the defaults that made it."""
        given = {}
        for name, option in options_of(self.model_class).items():
            value = plain(getattr(self, RENAMED.get(name, name), None))
            given[name] = None if type(value) is type(option.default) and value == option.default else value
        given["dtype"] = (
            np.dtype(self.dtype).name if self.dtype else "float32" if dtype == "float32" else None
        )
        if not isinstance(self.random_state, Integral):
            given["seed"] = int(check_random_state(self.random_state).randint(2**31))
        return self.model_class.of(given, edition_of(RunFolder(out).record() if out else None))

    def _takes_gaps(self) -> bool:
        return bool(getattr(self, "absent", None)) or self.model_class.needs.absent == "missing"

    def _engine(self) -> LocalEngine:
        return LocalEngine.within(plain(self.threads), parse_size(str(self.memory)))

    def _fit_in_memory(self, model: Model, source: Any, reading: Reading) -> None:
        check_given(model)
        with self._session() as session:
            with Fitting(
                session, model, Setup(source, reading, Limits(session.memory), float(self.tol))
            ) as fit:
                state, summary = fit.finish(fit.advance(int(self.max_iter) * fit.solver.steps))
                factors = {name: stored.array(fit.work.store) for name, stored in state.factors.items()}
            self._keep(
                session.store,
                Fitted.of(session.store, model, factors, state.modes, summary["history"], summary),
            )

    def _keep(self, store: Store, fitted: Fitted) -> None:
        self._fitted = fitted
        self.factors_, self.ids_, self.history_, self.summary_ = (
            fitted.factors,
            fitted.ids,
            fitted.history,
            fitted.summary,
        )
        self.n_components_, self.n_iter_ = fitted.model.rank, fitted.summary["iterations"]
        self.relative_error_ = fitted.summary["relative_error"]

    @contextmanager
    def _session(self) -> Iterator[Session]:
        """One whose blocks end with it."""
        engine = self._engine()
        with ScratchStore(Budget(engine.memory).held_input) as store, engine.session(store) as session:
            yield session

    @contextmanager
    def _in_python_terms(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            message = refusal.for_python({name: name for name in self.get_params(deep=False)} | RENAMED)
            is_sign = "takes no negative values" in message  # scikit-learn's checks look for other words
            raise Refusal("Negative values in data. " * is_sign + message) from None


def check_unmasked(name: str, array: Any) -> None:
    """Converting a masked array would bring back the values under its mask."""
    if np.ma.isMaskedArray(array) and (count := np.ma.count_masked(array)):
        raise Refusal(
            f"{name} has {count:,} masked cells. Fill them or leave them out: "
            "only FlexiFaCT, and NMF and CP with `absent`, take them."
        )


def plain(value: Any) -> Any:
    """As JSON can hold it. A grid search hands out NumPy's numbers."""
    if len(several := each_of(value)) > 1:
        return tuple(map(plain, several))
    if isinstance(value, os.PathLike):
        return location(value)
    return value.item() if isinstance(value, np.generic) else value
