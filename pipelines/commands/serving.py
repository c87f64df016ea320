"""What Transform, Predict and Recommend share: a model, data read as the fit's was, and one output file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import luigi

from matrixops.budget import Budget
from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest import Reading, fingerprint, mode_names
from matrixops.ingest.folders import Ingested, is_ingested
from matrixops.ingest.readers import paths
from matrixops.matrix import Matrix
from matrixops.runs.identity import Identity, Input
from matrixops.storage.paths import check_location, files_at
from matrixops.store import FileStore
from pipelines.commands.base import GoalTask
from pipelines.commands.reading import ReadingOptions
from pipelines.results.fitted import Fitted
from pipelines.results.loading import open_result, result_fingerprint
from pipelines.serving.output import Output
from tasks.engines.session import Session
from tasks.parameters import Location, Switch
from tasks.targets import target

FEWEST_SHARED = 0.05  # of the ids of the model or of the data, whichever has fewer
# By the format of the new data, the fit's options that apply to it.
INHERITED: dict[str, tuple[str, ...]] = dict.fromkeys(("text", "parquet"), ("columns", "format", "index"))
INHERITED |= dict.fromkeys(("mat", "npz", "h5ad"), ("variable",))

Table = tuple[Sequence[str], Iterable[Sequence[Any]]]  # headings, and batches of Arrow arrays


class ServingTask(ReadingOptions, GoalTask):
    """A subclass may leave out --model, and require the task that fits it."""

    is_base = True
    needs_data: ClassVar[bool] = True
    settings: ClassVar[tuple[str, ...]] = ()  # the task's own options

    model = Location(description="the folder of a finished fit, local or hdfs://...")
    data = Location(description="a file or folder, local or hdfs://...")
    out = Location(description="a .csv or .parquet file, local or hdfs://...")
    transpose = Switch(description="true or false; default: as in the fit")
    weighting = None  # always the fit's

    def table(self, runner: Session, fitted: Fitted, output: Output) -> Table:
        """Run the jobs. Their results are read as the batches are."""
        raise NotImplementedError

    def output(self) -> luigi.Target:
        return target(self.place)

    def workspace(self) -> Output:
        return Output(self.place)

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
        ours = next(kind for kind in type(self).__mro__ if ServingTask in kind.__bases__)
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
            table = self.table(session, open_result(self.model_path, Budget(session.memory)), output)
            output.write(*table, partial(identity.confirm, *identity.inputs))
        except DamagedBlock as damage:
            if damage.path.startswith(f"{output.path}/"):
                raise
            raise Refusal(f"{damage} Run the fit again in another folder.") from None

    def reading_for(self, fitted: Fitted) -> Reading:
        """The options given, and for those left out the fit's, where they say what the data means.

        Options about one file's spelling, such as --skip-lines, would silently harm a file spelt otherwise.
        """
        given, read_as = self.reading(), fitted.read_as
        format = _format(self.data_path, given)
        shared = INHERITED.get(format, ())
        if given.format and (given.format == "table") != (read_as.get("format") == "table"):
            shared = ("variable",) if "variable" in shared else ()
        inherited = {name: read_as[name] for name in shared if read_as.get(name) and not getattr(given, name)}
        if format != "text" and inherited.get("format") != "table":
            inherited.pop("format", None)
        transpose = self._turned(fitted) if self.transpose is None else self.transpose
        return replace(given, **inherited, transpose=transpose)

    def _turned(self, fitted: Fitted) -> bool:
        """As the fit turned its data, unless that was a 10x folder, or Ingest has already turned this."""
        if is_ingested(self.data_path) and Ingested.open(self.data_path).matrix.details["transposed"]:
            return False
        matrix = fitted.matrix
        by_option = matrix.details["transposed"] and mode_names(matrix) != ["cell", "gene"]
        return fitted.summary["settings"].get("transpose") or by_option

    def unshared(self, fitted: Fitted, new: Matrix, mode: int) -> str:
        """What to tell if the data has almost none of the model's ids in that mode."""
        known, shared, unknown = (
            fitted.mode_ids[mode],
            new.details["shared"][mode],
            new.details["dropped"][mode],
        )
        if not unknown or shared >= FEWEST_SHARED * min(len(known), shared + unknown):
            return ""
        return (
            f"{self.data_path} shares only {shared:,} of its {shared + unknown:,} {fitted.headings[mode]} "
            f"ids with the model, whose own are like {', '.join(map(str, known[:3]))}.\n"
            "Check --columns and --transpose."
        )


def _format(path: str, given: Reading) -> str:
    if paths.is_folder(path) and (is_ingested(path) or paths.tenx_files(path)):
        return "folder"
    named = given.format not in ("", "entries", "table")
    return given.format if named else paths.format_of(paths.part_files(path)[0])
