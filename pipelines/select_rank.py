"""Chooses a rank by fitting several, and scoring each on cells that it did not see."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import luigi
from luigi.task_register import Register, TaskClassException

from matrixops.errors import Refusal, flag
from matrixops.ingest import Reading, ingest
from matrixops.ingest.folders import INGESTED, Ingested
from matrixops.matrix import Layout, Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import RESULT
from matrixops.runs.identity import Identity
from matrixops.scoring.cells import Side
from matrixops.scoring.holdout import SHARE, Split, too_small
from matrixops.storage import blocks
from matrixops.storage.paths import on_hdfs
from matrixops.store import FileStore
from pipelines.convex import ConvexNMF
from pipelines.cp import product
from pipelines.export import REPORT, is_half_replaced, publish
from pipelines.export.ranks import rank_lines, rank_report
from pipelines.export.replacing import durable
from pipelines.fit import Fit
from pipelines.flexifact import FlexiFaCTOptions
from pipelines.loading import read_summary
from pipelines.model import MAX_RANK, check_range
from pipelines.nmf import NMFOptions
from pipelines.reading import ReadingOptions
from pipelines.serving.trained import Run, Trained
from pipelines.tri import TriFactorizationOptions
from tasks.jobs import TaskSession
from tasks.parameters import Location, Real, Text, Whole
from tasks.root import RootTask
from tasks.targets import target

log = logging.getLogger("factorflow")

# Each is a folder that --data accepts.
WHOLE, TRAINING = f"{BLOCKS}/data", f"{BLOCKS}/training"
SLACK = 0.005


def suggestion(errors: dict[int, float]) -> int:
    """The smallest rank that is nearly as good as the best, in what it misses and in what it explains."""
    best = min(errors.values())
    return min(rank for rank, error in errors.items() if error <= best + SLACK * min(best, abs(1 - best)))


def _approximation(runner: TaskSession, trained: Trained) -> tuple[list[Side], float]:
    """As stored sides, and its squared norm."""
    sides = trained.form.sides()
    grams = (wide.T @ wide for wide in (side.astype("float64") for side in sides))
    squares = trained.compute(runner, {"squares": product(grams).sum()}, "squares")["squares"]
    return trained.sides(runner, sides, "sides"), squares.array(runner.store).item()


class SelectRank(NMFOptions, TriFactorizationOptions, FlexiFaCTOptions, ReadingOptions, RootTask):
    """Fit --task at each of --ranks, score the fits on held-out cells, and suggest a rank."""

    task = Text("NMF", description="NMF (default), ConvexNMF, TriFactorization, CP or FlexiFaCT")
    ranks = Text(description="those to compare, such as 2,4,8")
    data = Location(description="a file or folder, local or hdfs://...")
    seed = Whole(description="of the held-out cells and the starts; default 0")
    init = Text(description="a method, such as random")
    dtype = Text(description="float64 or float32")
    cluster = Text(description=ConvexNMF.cluster.description)
    validation = Real(description=f"the share of entries that FlexiFaCT holds out; default {SHARE}")
    iterations = Whole(description="the upper limit of each fit")
    tol = Real(description=Fit.tol.description)
    plan = Text(significant=False, description=Fit.plan.description)

    @cached_property
    def fits(self) -> dict[int, Fit]:
        """An ordinary task for each rank, with a run folder of its own."""
        kind, options = self._kind(), self._options()
        if misplaced := [flag(name) for name in options if name not in kind.get_param_names(True)]:
            raise Refusal(
                f"{self.task} has no {' or '.join(misplaced)}. Leave it out, or choose another --task."
            )
        if self.validates:
            options = {"validation": SHARE} | options
        options["data"] = f"{self.out}/{WHOLE if self.validates else TRAINING}"
        # The one ingest has used these up, so they must not come back from luigi.cfg. --coupled needs one.
        options |= vars(Reading()) | {"skip_lines": "0", "encoding": self.encoding}
        return {
            rank: kind(**options | {"rank": rank, "out": f"{self.out}/ranks/{rank}"})
            for rank in self._ranks()
        }

    @property
    def validates(self) -> bool:
        """Whether absent cells are missing to the model, which can therefore hold out entries by itself."""
        return self._kind().model_class.needs.absent == "missing"

    def _kind(self) -> type[Fit]:
        try:
            if issubclass(kind := Register.get_task_cls(self.task), Fit) and hasattr(kind, "model_class"):
                return kind
        except TaskClassException:
            pass
        raise Refusal(f"--task is NMF, ConvexNMF, TriFactorization, CP or FlexiFaCT, not {self.task}.")

    def _options(self) -> dict[str, Any]:
        names = set(SelectRank.get_param_names(True)) - {"task", "ranks"}
        options = {name: value for name, value in self.param_kwargs.items() if name in names}
        return {name: value for name, value in options.items() if value is not None and value is not False}

    def _ranks(self) -> list[int]:
        given = (self.ranks or "").strip("[]() ").replace(",", " ").split()
        if not all(map(str.isdecimal, given)) or len(ranks := sorted(set(map(int, given)))) < 2:
            found = f", not {self.ranks}" if self.ranks else ""
            raise Refusal(f"--ranks takes two or more whole numbers, such as --ranks 2,4,8{found}.")
        for rank in ranks:
            check_range("ranks", rank, 1, MAX_RANK)
        return ranks

    def identity(self) -> Identity:
        """Without the ranks, so that a later command can add some."""
        fit = self.fits[min(self.fits)]
        if (model := fit.model()).is_given:
            raise Refusal(
                f"--init is {' or '.join(model.starts)} here, since given factors have only one rank."
            )
        if self.validation == 0:
            raise Refusal("--validation must be above 0, since the ranks are scored on those entries.")
        fit.identity()  # for its checks of the options
        identity = model.identity(self.data_path(self.data), self.reading())
        settings = {"task": model.name} | identity.settings | {"column_rank": self.column_rank}
        del settings["rank"]
        return Identity("SelectRank", settings, identity.sources)

    def output(self) -> luigi.Target:
        return target(f"{self.out}/{RESULT}")

    def _request(self) -> dict[str, Any]:
        fit = self.fits[min(self.fits)]
        return {"ranks": list(self.fits), "iterations": fit.iterations, "tol": fit.tol}

    def is_done(self, store: FileStore) -> bool:
        summary = read_summary(store)
        return bool(summary and self._request().items() <= summary.items() and not is_half_replaced(store))

    def work(self, runner: TaskSession, cut_for: int) -> None:
        store, matrix, scores = FileStore(self.out), self._ingest(runner, cut_for), []
        for number, (rank, fit) in enumerate(self.fits.items()):
            self.show(f"rank {rank}, fit {number + 1} of {len(self.fits)}", number / len(self.fits))
            scores.append(self._score(store, matrix, self._fitted(fit)))
            log.info("Rank %d has a held-out error of %.5g.", rank, scores[-1]["held_out_error"])
        summary = self._request() | {
            "data": self.data_path(self.data),
            "shape": matrix.shape,
            "entries": matrix.entries,
            "settings": self.identity().settings,
            "scores": scores,
            "suggested_rank": suggestion({score["rank"]: score["held_out_error"] for score in scores}),
        }
        with store.staging() as staged:
            with durable(f"{staged}/{REPORT}") as file:
                file.write(rank_report(summary).encode())
            publish(store, staged, summary)

    def _ingest(self, runner: TaskSession, cut_for: int) -> Matrix:
        model = self.fits[max(self.fits)].model()
        needs, layout = replace(model.needs, model=model.name), Layout(cut_for, model.rank, model.dtype)
        matrix = ingest(
            runner, self.data_path(self.data), self.reading(), needs, layout, f"{WHOLE}/{INGESTED}"
        )
        if not self.validates:
            Split(matrix, model.seed).write_training(runner, f"{TRAINING}/{INGESTED}")
        if not on_hdfs(self.out):  # a fit would refuse damaged input, but found here it is rebuilt
            Ingested.open(self.fits[model.rank].data).verify()
        return matrix

    def _fitted(self, fit: Fit) -> Run:
        fit.run()
        return Run(fit.out)

    def _score(self, store: FileStore, matrix: Matrix, run: Run) -> dict[str, Any]:
        summary = run.summary
        score = {"rank": summary["settings"]["rank"]} | {
            key: summary[key] for key in ("iterations", "converged")
        }
        if not self.validates:
            return score | {"held_out_error": self._held_out_error(store, matrix, run)}
        if not summary["held_out"]:
            raise too_small(matrix)
        rmse = summary["held_out"][-1]
        return score | {
            "held_out_error": rmse / math.sqrt(matrix.squares / matrix.entries),
            "held_out_rmse": rmse,
        }

    def _held_out_error(self, store: FileStore, matrix: Matrix, run: Run) -> float:
        folder, work = (f"{BLOCKS}/{name}-{run.fingerprint()}" for name in ("score", "scoring"))
        if not store.has(folder):
            split = Split(replace(matrix, folder=store.path(matrix.folder)), run.trained.model.seed)
            runner, training = self.runner(FileStore(store.path(work))), f"{TRAINING}/{INGESTED}/blocks"
            error = split.error(runner, store.path(training), *_approximation(runner, run.trained), "errors")
            with store.publish(folder) as write:
                write("error", 0, blocks.from_json(error))
        if store.has(work):
            store.remove(work)
        return blocks.to_json(store.read(folder, "error"))

    def announcement(self) -> str:
        summary = read_summary(FileStore(self.out))
        assert summary
        return "\n".join([f"Result: {self.output().path} (open {REPORT})", *rank_lines(summary)])
