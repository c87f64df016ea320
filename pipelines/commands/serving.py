"""What the tasks that use a fit share: a model, data read as the fit's was, and one output file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

import luigi

from matrixops.budget import Budget
from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest import Reading, fingerprint
from matrixops.runs.identity import Identity, Input
from matrixops.storage.paths import check_location, files_at
from matrixops.store import FileStore
from pipelines.commands.base import GoalTask
from pipelines.commands.reading import ReadingOptions
from pipelines.models.options import each_of, numbered
from pipelines.results.fitted import Fitted
from pipelines.results.loading import open_result, result_fingerprint
from pipelines.serving.newcomers import with_newcomers
from pipelines.serving.output import Output, Table
from tasks.engines.session import Session
from tasks.parameters import Location, Locations, Parts, Switch
from tasks.targets import target


class ServingTask(ReadingOptions, GoalTask):
    """A subclass may leave out --model, and require the task that fits it."""

    is_base = True
    needs_data: ClassVar[bool] = True
    settings: ClassVar[tuple[str, ...]] = ()  # the task's own options
    endings: ClassVar[tuple[str, ...]] = ("csv", "parquet")

    model = Location(description="the folder of a finished fit, local or hdfs://...")
    data = Parts(description="a file, folder or pattern, local or hdfs://...; may be repeated")
    out = Location(description="a .csv or .parquet file, local or hdfs://...")
    coupled = Locations(description="side data like the fit's, whose new ids are folded in and served too")
    transpose = Switch(description="true or false; default: as in the fit")
    # The columns and their weights are always the fit's, and every row gets an answer.
    weighting = keep_columns = drop_rows = drop_columns = None
    stop_words = word_pairs = row_entries = row_sum = column_entries = column_sum = None

    def write(self, runner: Session, fitted: Fitted, output: Output, check: Callable[[], None]) -> None:
        raise NotImplementedError

    def output(self) -> luigi.Target:
        return target(self.place)

    def workspace(self) -> Output:
        return Output(self.place, self.endings)

    @property
    def model_path(self) -> str:
        return self.path_of("model")

    @property
    def data_path(self) -> str:
        return check_location("data", self.data)

    def identity(self) -> Identity:
        inputs = {"model": Input.of(self.model_path, partial(result_fingerprint, self.model_path))}
        if self.data or self.needs_data:
            inputs["data"] = Input.of(self.data_path, partial(fingerprint, self.data_path, self.reading()))
        for name, path in numbered("coupled", self.coupled).items():
            inputs[name] = Input.of(path, partial(fingerprint, path, Reading()))
        ours = next(kind for kind in type(self).__mro__ if {ServingTask, TableTask} & {*kind.__bases__})
        defaults = {name: getattr(ours, name).task_value(ours.__name__, name) for name in self.settings}
        chosen = {name: getattr(self, name) for name in self.settings}
        implied = replace(Reading(), transpose=None, weighting=None).settings | defaults  # type: ignore[arg-type]
        return Identity(ours.__name__, self.reading().settings | chosen, inputs, implied)

    def is_done(self, store: FileStore) -> bool:
        return store.files.exists(self.place)

    def default_engine(self) -> str:
        return super().default_engine() if files_at(self.model_path).reaches_cluster else "local"

    def work(self, session: Session, identity: Identity, memory: int) -> None:
        output = self.workspace()
        try:
            fitted = open_result(self.model_path, Budget(session.memory))
            if self.coupled:
                fitted = with_newcomers(fitted, session, each_of(self.coupled))
            self.write(session, fitted, output, partial(identity.confirm, *identity.inputs))
        except DamagedBlock as damage:
            if damage.path.startswith(f"{output.path}/"):
                raise
            raise Refusal(f"{damage} Run the fit again in another folder.") from None


class TableTask(ServingTask):
    is_base = True

    def table(self, runner: Session, fitted: Fitted, output: Output) -> Table:
        """Run the jobs. Their results are read as the batches are."""
        raise NotImplementedError

    def write(self, runner: Session, fitted: Fitted, output: Output, check: Callable[[], None]) -> None:
        output.write(*self.table(runner, fitted, output), check)
