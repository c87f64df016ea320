"""Chooses a rank by fitting several, and scoring each on cells that it did not see."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import luigi

from matrixops.algorithms.observed import product
from matrixops.errors import Refusal, flag
from matrixops.ingest import Reading
from matrixops.ingest.folders import INGESTED, Ingested
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.phases import Limits
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import RANKS, RESULT, RunFolder
from matrixops.runs.identity import Identity, edition_of
from matrixops.scoring.holdout import SHARE, Holdout, too_small
from matrixops.storage import blocks
from matrixops.store import FileStore
from pipelines.commands.base import GoalTask
from pipelines.commands.evaluate import Evaluate
from pipelines.commands.fit import Fit, ModelTask, add_parameter, parameter
from pipelines.commands.reading import ReadingOptions
from pipelines.commands.split import Split
from pipelines.fitting.goals import identity_of
from pipelines.fitting.solver import Setup
from pipelines.models.base import MAX_RANK, TOL_HELP
from pipelines.models.multilinear import Multilinear
from pipelines.models.options import check_range, options_of
from pipelines.results.comparing import agreement, held_out_error
from pipelines.results.export import REPORT, is_whole, publish
from pipelines.results.export.ranks import RanksSummary, Score, rank_lines, rank_report
from pipelines.results.export.replacing import durable
from pipelines.results.fitted import Fitted
from pipelines.results.labels import labels_input
from pipelines.results.loading import open_result, result_fingerprint
from pipelines.results.reading import read_summary
from tasks.engines.session import Session
from tasks.luigi_internals.console import task_named
from tasks.parameters import Location, Parts, Real, Switch, Text, Whole
from tasks.targets import target

log = logging.getLogger("factorflow")

# Each is a folder that --data accepts.
WHOLE, TRAINING = f"{BLOCKS}/data", f"{BLOCKS}/training"
SPLIT = f"{BLOCKS}/split"
UNREAD = vars(Reading()) | {"skip_lines": "0"}
OF_LABELS = ("nmi", "ari")
SCORES = ("ndcg", "precision", "recall", "rmse", *OF_LABELS)
SLACK = 0.005
MASKED_SLACK = 0.0005  # a true mask punishes too high a rank by itself, and a light component gains little


def suggestion(errors: dict[int, float], slack: float = SLACK) -> int:
    """The smallest rank that is nearly as good as the best, in what it misses and in what it explains."""
    best = min(errors.values())
    return min(rank for rank, error in errors.items() if error <= best + slack * min(best, abs(1 - best)))


def _error_over_stand_ins(runner: Runner, fitted: Fitted, whole: Matrix, training: Matrix) -> float:
    wide = (each.astype("float64") for each in fitted.model.mode_matrices(fitted.solution))
    squares = fitted.compute(runner, {"squares": product(M.T @ M for M in wide).sum()}, "squares")["squares"]
    holdout, norm = (
        Holdout(whole, fitted.model.seed, fitted.model.named_needs.absent),
        squares.array(runner.store),
    )
    return holdout.error(runner, training.folder, fitted.mode_matrices(runner), norm.item(), "errors")


class SelectRank(ReadingOptions, GoalTask):
    """Fit --task at each of --ranks, score the fits on held-out cells, and suggest a rank."""

    shown_stages = (*Fit.shown_stages, "Score")

    task = Text("NMF", description="the fit to run, such as NMF (default), CP or FlexiFaCT")
    ranks = Text(description="those to compare, such as 2,4,8")
    data = Parts(description="a file, folder or pattern, local or hdfs://...; may be repeated")
    iterations = Whole(description="the upper limit of each fit")
    tol = Real(description=TOL_HELP)
    plan = Text(significant=False, description=Fit.plan.description)
    score = Text(description="one of Evaluate's to choose by, such as ndcg, which is ImplicitALS's default")
    stability = Switch(significant=False, description="false spares NMF and CP a second fit of each rank")
    labels = Location(description="for --score nmi or ari: an id and its known label on each line")

    @classmethod
    def get_params(cls) -> list[tuple[str, luigi.Parameter]]:
        """With the options of every model that has a task by now, a user's too."""
        for model in ModelTask.models:
            for name, option in options_of(model).items():
                if name != "rank" and not hasattr(SelectRank, name):
                    add_parameter(SelectRank, name, parameter(option, option.help))
        return super().get_params()

    @cached_property
    def fits(self) -> dict[int, Fit]:
        """An ordinary task for each rank, with a run folder of its own."""
        kind = self._kind()
        own = set(SelectRank.get_param_names(True)) - {"task", "ranks", "score", "labels", "stability"}
        options = {name: getattr(self, name) for name in own if getattr(self, name) is not None}
        if misplaced := [flag(name) for name in sorted(options.keys() - kind.get_param_names(True))]:
            raise Refusal(
                f"{self.task} has no {' or '.join(misplaced)}. Leave it out, or choose another --task."
            )
        options = kind.model_class.defaults_in(edition_of(self.workspace().record())) | options
        if self.validates:
            options = {"validation": SHARE} | options
        options["data"] = f"{self.place}/{self._fitted_to}"
        # The one ingest has used these up, so they must not come back from luigi.cfg. --coupled needs one.
        options |= UNREAD | {"encoding": self.encoding}
        return {
            rank: kind(**options | {"rank": rank, "out": f"{self.place}/{RANKS}/{rank}"})
            for rank in self._ranks()
        }

    @property
    def validates(self) -> bool:
        """Whether the model holds out entries by itself."""
        return "validation" in options_of(self._kind().model_class) and not self._measure

    @property
    def _measure(self) -> str | None:
        """The score of Evaluate that decides, if any."""
        if self.score not in (None, *SCORES):
            raise Refusal(f"--score is {', '.join(SCORES[:-1])} or {SCORES[-1]}, not {self.score}.")
        if self.score in OF_LABELS and not self.labels:
            raise Refusal(f"--score {self.score} compares clusters with known labels. Add --labels.")
        return self.score or (None if self._kind().model_class.predicts_values else "ndcg")

    @property
    def _fitted_to(self) -> str:
        if self.validates or self._measure in OF_LABELS:
            return WHOLE
        return f"{SPLIT}/train" if self._measure else TRAINING

    def _kind(self) -> type[Fit]:
        if issubclass(kind := task_named(self.task), Fit) and hasattr(kind, "model_class"):
            return kind
        raise Refusal(
            f"--task is NMF, ConsensusNMF, ConvexNMF, TriFactorization, CP, FlexiFaCT or ImplicitALS, "
            f"not {self.task}."
        )

    def _ranks(self) -> list[int]:
        given = (self.ranks or "").strip("[]() ").replace(",", " ").split()
        if not all(map(str.isdecimal, given)) or len(ranks := sorted(set(map(int, given)))) < 2:
            found = f", not {self.ranks}" if self.ranks else ""
            raise Refusal(f"--ranks takes two or more whole numbers, such as --ranks 2,4,8{found}.")
        for rank in ranks:
            check_range("ranks", rank, 1, MAX_RANK)
        return ranks

    def workspace(self) -> RunFolder:
        return RunFolder(self.place, further=(RANKS,))

    def identity(self) -> Identity:
        """Without the ranks and what follows from them, so that a later command can add some."""
        first, *_, last = (fit.goal().model for fit in self.fits.values())
        if first.is_given:
            raise Refusal(
                f"--init is {' or '.join(first.starts)} here, since given factors have only one rank."
            )
        if getattr(first, "validation", None) == 0:
            raise Refusal("--validation must be above 0, since the ranks are scored on those entries.")
        identity = identity_of(first, self.path_of("data"), self.reading(), self.workspace().record())
        varying = {name for name, value in vars(first).items() if value != getattr(last, name)}
        settings, implied = (
            {"task": first.name} | {name: value for name, value in each.items() if name not in varying}
            for each in (identity.settings, identity.implied)
        )
        inputs = identity.inputs
        if self._measure:
            settings["score"] = self._measure
        if self._measure in OF_LABELS:
            inputs = inputs | {"labels": labels_input(self.labels)}
        return Identity("SelectRank", settings, inputs, implied)

    def output(self) -> luigi.Target:
        return target(f"{self.place}/{RESULT}")

    def _request(self) -> dict[str, Any]:
        fit = self.fits[min(self.fits)]
        return {"ranks": list(self.fits), "iterations": fit.iterations, "tol": fit.tol}

    def is_done(self, store: FileStore) -> bool:
        summary = read_summary(store)
        return bool(summary and self._request().items() <= summary.items() and is_whole(store, summary))

    def work(self, session: Session, identity: Identity, memory: int) -> None:
        setup = Setup(self.path_of("data"), self.reading(), Limits(memory), 0, identity.confirm)
        store, matrix, scores = FileStore(self.place), self._ingest(session, setup), []
        for number, (rank, fit) in enumerate(self.fits.items()):
            self.show(f"rank {rank}, fit {number + 1} of {len(self.fits)}", number / len(self.fits))
            self.show_stage("Prepare")
            fit.run()
            self.show_stage("Score")
            scores.append(self._score(store, matrix, fit.place) | self._stability(store, fit))
            found = scores[-1].get("score", scores[-1]["held_out_error"])
            log.info("Rank %d has a held-out %s of %.5g.", rank, self._measure or "error", found)
        errors = {score["rank"]: score["held_out_error"] for score in scores}
        summary: RanksSummary = {
            **cast(RanksSummary, self._request()),
            "data": setup.source,
            "shape": list(matrix.shape),
            "entries": matrix.entries,
            "settings": identity.settings,
            "scores": scores,
            "suggested_rank": suggestion(errors, MASKED_SLACK if self._is_masked(store) else SLACK),
        }
        with store.staging() as staged:
            with durable(f"{staged}/{REPORT}") as file:
                file.write(rank_report(summary).encode())
            publish(store, staged, summary)

    def _ingest(self, session: Session, setup: Setup) -> Matrix:
        fit = self.fits[max(self.fits)]
        matrix = setup.ingest(session, model := fit.model(), f"{WHOLE}/{INGESTED}")
        if self._fitted_to == f"{SPLIT}/train":
            self._step(Split, data=f"{self.place}/{WHOLE}", by="user", out=f"{self.place}/{SPLIT}").run()
            return matrix
        if self._fitted_to == TRAINING:
            Holdout(matrix, model.seed, masked=isinstance(model, Multilinear)).write_training(
                session, f"{TRAINING}/{INGESTED}"
            )
        if not FileStore(self.place).files.checks:  # a fit would refuse damaged input; here it is rebuilt
            Ingested.open(fit.data).verify()
        return matrix

    def _score(self, store: FileStore, matrix: Matrix, run: str) -> Score:
        summary = read_summary(FileStore(run))
        assert summary
        facts = summary["settings"]["rank"], summary["iterations"], summary["converged"]
        score = Score(rank=facts[0], iterations=facts[1], converged=facts[2], held_out_error=0)
        if self._measure:
            return score | self._evaluated(run, self._measure)
        if not self.validates:
            return score | {"held_out_error": self._held_out_error(store, matrix, run)}
        if not summary["held_out"]:
            raise too_small(matrix)
        rmse, size = summary["held_out"][-1], math.sqrt(matrix.squares / matrix.entries)
        return score | {"held_out_error": rmse / size, "held_out_rmse": rmse}

    def _training(self, store: FileStore) -> Matrix:
        training = Matrix.open(store, f"{TRAINING}/{INGESTED}/matrix")
        return replace(training, folder=store.path(training.folder))

    def _is_masked(self, store: FileStore) -> bool:
        return self._fitted_to == TRAINING and "withheld" in self._training(store).details

    def _stability(self, store: FileStore, fit: Fit) -> Any:
        """A consensus knows its own. NMF and CP are compared with a second fit, from a random start."""
        if own := (fitted := open_result(fit.place)).summary.get("stability"):
            return {"stability": sum(own) / len(own)}
        if self.stability is False or not self._is_masked(store):
            return {}
        other = {"init": "random", "seed": fitted.model.seed ^ 1, "out": f"{fit.place}-again"}
        (again := type(fit)(**fit.param_kwargs | other)).run()
        return {"stability": agreement(fitted, open_result(again.place))}

    def _step(self, kind: Any, **options: Any) -> Any:
        """A task with this one's resources, which takes no reading options from luigi.cfg."""
        shared = UNREAD | {name: getattr(self, name) for name in ("memory", "threads", "engine", "seed")}
        names = kind.get_param_names(True)
        return kind(
            **{name: value for name, value in shared.items() if name in names and value is not None} | options
        )

    def _evaluated(self, run: str, name: str) -> Any:
        against = {"labels": self.labels} if name in OF_LABELS else {"data": f"{self.place}/{SPLIT}/test"}
        out = f"{self.place}/{BLOCKS}/scores/{result_fingerprint(run)}.json"
        (task := self._step(Evaluate, model=run, out=out, **against)).run()
        if name not in (scores := task.scores()):
            raise Refusal(f"{self.task} has no --score {name} here, only {', '.join(scores['baseline'])}.")
        ours, plain = scores[name], scores["baseline"][name]
        return {
            "score": ours,
            "baseline": plain,
            "held_out_error": ours / (plain or 1) if name == "rmse" else 1 - ours,
        }

    def _held_out_error(self, store: FileStore, matrix: Matrix, run: str) -> float:
        folder, work = (f"{BLOCKS}/{name}-{result_fingerprint(run)}" for name in ("score", "scoring"))
        if not store.has(folder):
            fitted, whole = open_result(run), replace(matrix, folder=store.path(matrix.folder))
            measure = held_out_error if self._is_masked(store) else _error_over_stand_ins
            with self.session(FileStore(store.path(work))) as session:
                error = measure(session, fitted, whole, self._training(store))
            with store.publish(folder) as write:
                write("error", 0, blocks.from_json(error))
        if store.has(work):
            store.remove(work)
        return blocks.to_json(store.read(folder, "error"))

    def announcement(self) -> str:
        summary = cast(RanksSummary, read_summary(FileStore(self.place)))
        return "\n".join([f"Result: {self.output().path} (open {REPORT})", *rank_lines(summary)])
