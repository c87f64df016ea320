"""A Luigi task whose work goes through the driver."""

from luigi.task import flatten

from matrixops.errors import Failure
from matrixops.runs.folder import RunFolder, Workspace
from matrixops.storage.paths import check_location, locations
from pipelines.fitting.driver import Goal, drive
from tasks.base import CommandTask, displayed


class GoalTask(CommandTask):
    """A subclass gives a goal(), or has the methods of a Goal itself."""

    is_base = True

    def goal(self) -> Goal:
        return self

    def workspace(self) -> Workspace:
        return RunFolder(self.place)

    def path_of(self, name: str) -> str:
        """The input that an option names, or else the outputs of the tasks that a subclass requires.

        If it requires a dict with that name, only those under it.
        """
        if not (given := getattr(self, name)):
            required = self.input()
            targets = flatten(required.get(name, required) if isinstance(required, dict) else required)
            given = locations(each.path for each in targets if hasattr(each, "path"))
        return check_location(name, given)

    def complete(self) -> bool:
        try:
            place = self.workspace()
            if not place.files.exists(place.path) or (self.is_command and not place.is_tidy):
                return False
            goal = self.goal()
            return place.holds(goal.identity()) and goal.is_done(place.store) and not self._has_stale_input()
        except (Failure, OSError):
            return False  # run() meets the same trouble, and tells it better than Luigi would here

    def _has_stale_input(self) -> bool:
        """Luigi does not look above a complete task, and would miss a required fit that is out of date."""
        ours = (task for task in self.deps() if isinstance(task, GoalTask))
        return any(task.output().exists() and not task.complete() for task in ours)

    @displayed
    def run(self) -> None:
        drive(self.goal(), self.session, self.show)
