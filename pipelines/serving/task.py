"""What Transform, Predict and Recommend share: a model, data read as the fit's was, and one output file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import luigi

from matrixops.errors import DamagedBlock, Failure, Refusal
from matrixops.ingest import Reading, fingerprint, mode_names
from matrixops.ingest.folders import Ingested, is_ingested
from matrixops.ingest.readers import paths
from matrixops.matrix import Matrix
from matrixops.runs.identity import Identity, Input
from matrixops.storage.paths import check_location, on_hdfs
from pipelines.reading import ReadingOptions
from pipelines.serving.output import Output
from pipelines.serving.trained import Run
from tasks.base import CommandTask, displayed
from tasks.jobs import TaskSession
from tasks.parameters import Location
from tasks.targets import target

FEWEST_SHARED = 0.05  # of the ids of the model or of the data, whichever has fewer
# By the format of the new data, the fit's options that apply to it.
INHERITED: dict[str, tuple[str, ...]] = dict.fromkeys(("text", "parquet"), ("columns", "format", "index"))
INHERITED |= dict.fromkeys(("mat", "npz", "h5ad"), ("variable",))

Table = tuple[Sequence[str], Iterable[Sequence[Any]]]  # headings, and batches of Arrow arrays


class ServingTask(ReadingOptions, CommandTask):
    """A subclass may leave out --model, and require the task that fits it."""

    is_base = True
    needs_data: ClassVar[bool] = True

    model = Location(description="the folder of a finished fit, local or hdfs://...")
    data = Location(description="a file or folder, local or hdfs://...")
    out = Location(description="a .csv or .parquet file, local or hdfs://...")
    transpose = luigi.OptionalBoolParameter(
        None,
        parsing=luigi.BoolParameter.EXPLICIT_PARSING,
        description="true or false; default: as in the fit",
    )
    weighting = None  # always the fit's

    def settings(self) -> dict[str, Any]:
        """The task's own options."""
        return {}

    def table(self, runner: TaskSession, run: Run, output: Output) -> Table:
        """Run the jobs. Their results are read as the batches are."""
        raise NotImplementedError

    def output(self) -> luigi.Target:
        return target(self.out)

    def model_path(self) -> str:
        required = self.input()
        return check_location("model", self.model or getattr(required, "path", None))

    def identity(self) -> Identity:
        model, reading = self.model_path(), self.reading()
        sources = {"model": Input.of(model, lambda: Run(model).fingerprint())}
        if self.data or self.needs_data:
            sources["data"] = Input.of(
                check_location("data", self.data), lambda: fingerprint(self.data, reading)
            )
        ours = next(kind for kind in type(self).__mro__ if ServingTask in kind.__bases__)
        return Identity(ours.__name__, reading.settings | self.settings(), sources)

    def complete(self) -> bool:
        try:
            output = Output(check_location("out", self.out))
            return output.files.exists(output.path) and output.is_made(self.identity())
        except (Failure, OSError):
            return False  # run() meets the same trouble, and tells it better than Luigi would here

    @displayed
    def run(self) -> None:
        identity, output = self.identity(), Output(check_location("out", self.out))
        if output.is_made(identity):
            return
        runner = self.runner(output.store)
        if not (self.engine or on_hdfs(self.model_path())):
            runner.cluster = None  # it could not reach the model's blocks
        with output.claim(identity):
            try:
                output.folder.repairing(partial(self._work, runner, output, identity))
            except DamagedBlock as damage:
                raise Refusal(f"{damage} Run the fit again in another folder.") from None

    def _work(self, runner: TaskSession, output: Output, identity: Identity) -> None:
        def check() -> None:
            if self.identity() != identity:
                raise Refusal("--model or --data changed while it was being read. Run the command again.")

        if not output.is_made(identity):  # by the command that we waited for
            output.write(*self.table(runner, Run(self.model_path()), output), check)

    def reading_for(self, run: Run) -> Reading:
        """The options given, and for those left out the fit's, where they say what the data means.

        Options about one file's spelling, such as --skip-lines, would silently harm a file spelt otherwise.
        """
        given, fitted = self.reading(), run.trained.read_as
        format = _format(self.data, given)
        shared = INHERITED.get(format, ())
        if given.format and (given.format == "table") != (fitted.get("format") == "table"):
            shared = ("variable",) if "variable" in shared else ()
        inherited = {name: fitted[name] for name in shared if fitted.get(name) and not getattr(given, name)}
        if format != "text" and inherited.get("format") != "table":
            inherited.pop("format", None)
        transpose = self._turned(run) if self.transpose is None else self.transpose
        return replace(given, **inherited, transpose=transpose)

    def _turned(self, run: Run) -> bool:
        """As the fit turned its data, unless that was a 10x folder, or Ingest has already turned this."""
        if is_ingested(self.data) and Ingested.open(self.data).matrix.details["transposed"]:
            return False
        matrix = run.trained.matrix
        by_option = matrix.details["transposed"] and mode_names(matrix) != ["cell", "gene"]
        return run.record["settings"]["transpose"] or by_option

    def check_shared(self, run: Run, new: Matrix, modes: Iterable[int]) -> None:
        """Refuse data that has almost none of the model's ids."""
        for mode in modes:
            known, shared, unknown = run.ids[mode], new.details["shared"][mode], new.details["dropped"][mode]
            name = run.trained.headings[mode]
            if unknown and shared < FEWEST_SHARED * min(len(known), shared + unknown):
                raise Refusal(
                    f"{self.data} shares only {shared:,} of its {shared + unknown:,} {name} ids "
                    f"with the model, whose own are like {', '.join(map(str, known[:3]))}.\n"
                    "Check --columns and --transpose."
                )


def _format(path: str, given: Reading) -> str:
    if paths.is_folder(path) and (is_ingested(path) or paths.tenx_files(path)):
        return "folder"
    named = given.format not in ("", "entries", "table")
    return given.format if named else paths.format_of(paths.part_files(path)[0])
