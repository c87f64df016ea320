"""Similar: each item's nearest items."""

from matrixops.errors import Refusal
from pipelines.commands.serving import TableTask
from pipelines.results.fitted import Fitted
from pipelines.serving.lists import list_table, mode_named, neighbours
from pipelines.serving.output import Output, Table
from tasks.engines.session import Session
from tasks.parameters import Text, Whole


class Similar(TableTask):
    """Write the --top items that are nearest to each item of --model, by the cosine of their rows."""

    needs_data = False
    settings = ("top", "mode")

    top = Whole(10, description="the most neighbours of each item; default 10")
    mode = Text("2", description="whose ids to compare, by name or from 1; default 2, the items")

    def table(self, runner: Session, fitted: Fitted, output: Output) -> Table:
        if self.data:
            raise Refusal("Similar takes no --data. It compares the items of --model.")
        mode = mode_named(fitted, self.mode)
        modes = {"rows": (fitted.headings[mode], mode), "items": ("similar", mode)}
        return list_table(neighbours(fitted, runner, mode, self.top), fitted, modes, output)
