"""Evaluate: a model's scores on held-out data or known labels, beside those of a plain baseline."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace

from matrixops.errors import Refusal
from matrixops.runs.identity import Identity
from matrixops.storage.paths import files_at
from pipelines.commands.serving import ServingTask
from pipelines.models.options import check_range
from pipelines.results.fitted import Fitted
from pipelines.results.labels import labels_input
from pipelines.serving.output import Output
from pipelines.serving.scores import BASELINES, Scores, held_out, is_better, losses, of_clusters
from tasks.engines.session import Session
from tasks.parameters import Location, Parts, Real, Text, Whole

log = logging.getLogger("factorflow")


class Evaluate(ServingTask):
    """Score --model on held-out --data or on known --labels, beside a plain baseline."""

    needs_data = False
    settings = ("top", "relevant", "threshold")
    endings = ("json",)

    data = Parts(description="held-out entries, such as the test folder of a Split")
    labels = Location(description="in place of --data: an id and its known label on each line")
    out = Location(description="a .json file, local or hdfs://...")
    top = Whole(10, description="the length of the lists that are scored; default 10")
    relevant = Real(description="the least value of an item that a list should have; default: any above 0")
    threshold = Text(description="fail unless the scores are this good, as in ndcg=0.2,rmse=baseline")

    def identity(self) -> Identity:
        if bool(self.data) == bool(self.labels):
            raise Refusal("Give either --data, with held-out entries, or --labels.")
        check_range("top", self.top, 1, 10**6)
        if self.relevant is not None and not self.relevant > 0:
            raise Refusal(f"--relevant must be above 0, not {self.relevant}.")
        self._thresholds()
        identity = super().identity()
        if not self.labels:
            return identity
        return replace(identity, inputs=identity.inputs | {"labels": labels_input(self.labels)})

    def _thresholds(self) -> dict[str, float | None]:
        """None stands for the baseline's score."""
        pairs = [
            item.replace(" ", "").partition("=")[::2] for item in (self.threshold or "").split(",") if item
        ]
        try:
            if all(name in BASELINES for name, _ in pairs):
                return {name: None if value == "baseline" else float(value) for name, value in pairs}
        except ValueError:
            pass
        raise Refusal(
            f"--threshold takes a list like ndcg=0.2,rmse=baseline, not {self.threshold}.\n"
            f"The scores are {', '.join(BASELINES)}."
        )

    def write(self, runner: Session, fitted: Fitted, output: Output, check: Callable[[], None]) -> None:
        if self.labels:
            scores = of_clusters(fitted, self.path_of("labels"), self.reading())
        else:
            scores = held_out(fitted, runner, self.data_path, self.reading(), self.top, self.relevant)
        for loss in losses(scores):
            log.warning(loss)
        self._hold_to_thresholds(scores)
        output.write_json(scores, check)

    def _hold_to_thresholds(self, scores: Scores) -> None:
        """No file is written, so that a task which requires this one does not run."""
        for name, given in self._thresholds().items():
            if name not in scores:
                raise Refusal(
                    f"--threshold names {name}, and the scores here are {', '.join(scores['baseline'])}."
                )
            needed = scores["baseline"][name] if given is None else given
            if not (is_better(name, scores[name], needed) or scores[name] == given):
                raise Refusal(
                    f"The model's {name} is {scores[name]:.4f}, which misses the --threshold of {needed:.4f}"
                    f"{' (the baseline)' * (given is None)}.\n{self.place} is not written."
                )

    def scores(self) -> Scores:
        return json.loads(bytes(files_at(self.place).read(self.place)))

    def announcement(self) -> str:
        scores = self.scores()
        lines = (
            f"{name:<10}{scores[name]:.4f}, against {plain:.4f} for {BASELINES[name]}"
            for name, plain in scores["baseline"].items()
        )
        return "\n".join([*lines, super().announcement()])
