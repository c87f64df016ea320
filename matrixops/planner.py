"""Turns expressions into jobs. A plan is data: building one runs nothing, and it prints."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from matrixops.budget import Budget
from matrixops.expressions import Axis, Expr, label, rowwise, summed, transposed
from matrixops.graph import rewrite, walk
from matrixops.job import Job, Runner
from matrixops.kernels import products
from matrixops.phases import Limits, origin
from matrixops.planning.compiler import Compiler
from matrixops.planning.schedule import is_placed, schedule
from matrixops.storage.stores import Stored


@dataclass(frozen=True)
class Plan:
    """Jobs whose folders are relative, and whose inputs are names or the folders of earlier jobs."""

    jobs: tuple[Job, ...]
    outputs: dict[str, Stored | str]  # a str is an input that passes through

    def __str__(self) -> str:
        return "\n".join(f"{number:>2}  {job}" for number, job in enumerate(self.jobs, 1))

    def run(
        self, runner: Runner, folder: str, inputs: Mapping[str, Stored], spent: Collection[str] = ()
    ) -> dict[str, Stored]:
        """Run below `folder`. The inputs named in `spent` may be freed once they are read."""
        for job in sorted(self.jobs, key=lambda job: -job.peak):  # before any runs, and for the largest
            Budget(runner.memory).require(job.peak, job.work)
        readers = Counter(value.address for value in inputs.values())
        spent = [name for name in spent if readers[inputs[name].address] == 1]
        runner.run([_bind(job, folder, inputs, spent) for job in self.jobs])
        return {
            name: inputs[value] if isinstance(value, str) else value.at(f"{folder}/{value.folder}")
            for name, value in self.outputs.items()
        }


def _bind(job: Job, folder: str, inputs: Mapping[str, Stored], spent: list[str]) -> Job:
    given = {key: source for key, source in job.inputs.items() if source in inputs}
    folders = {key: f"{folder}/{source}" for key, source in job.inputs.items()}
    folders |= {key: inputs[source].folder for key, source in given.items()}
    names = job.arguments["names"] | {key: inputs[source].name for key, source in given.items()}
    freed = [key for key in job.arguments["last"] if key not in given or given[key] in spent]
    arguments = job.arguments | {"names": names, "last": freed}
    return replace(job, folder=f"{folder}/{job.folder}", inputs=folders, arguments=arguments)


def lower(outputs: Mapping[str, Expr], limits: Limits) -> dict[str, Expr]:
    """Make each product with data a gather (MM-1) or a scatter (MM-2)."""
    return rewrite(outputs, {}, lambda node: _lower(node, limits) if node.kind == "product" else node)


def _lower(node: Expr, limits: Limits) -> Expr:
    A, B = node.args[0], node.args[1].astype(node.dtype)
    turned = A.kind == "view"
    X = A.T if turned else A
    # Walking X as it is stored, A B is a gather and A^T B a scatter. The stored transpose swaps the two.
    if not X.varies and _scatters(node, X, turned, limits) != turned:
        X, turned = transposed(X), not turned
    symbol = f"{label(A)} {{1}}" if not X.varies else "{}^T {}" if turned else "{} {}"
    if turned:
        return summed(products.scatter, X, B, shape=node.shape, symbol=symbol)
    return rowwise(products.gather, X, B, shape=node.shape, symbol=symbol, whole=(1,))


def _scatters(node: Expr, X: Expr, turned: bool, limits: Limits) -> bool:
    B = node.args[1]
    if not limits.fused:
        return True  # as in the paper
    if limits.broadcasts(node if turned else B):
        return turned
    if limits.broadcasts(B if turned else node):
        return not turned
    # Neither end fits. A gather reads all of B for every block; a scatter sends at most a row for each entry.
    assert isinstance(node.shape[0], Axis)
    return origin(X).entries < node.shape[0].blocks * int(B.shape[0]) // 8


def plan(
    outputs: Mapping[str, Expr], limits: Limits, steps: Collection[str] = (), use_driver: bool = False
) -> Plan:
    """The jobs that compute `outputs`.

    Without fusion, each product and update on the way to the outputs named in `steps` is a job, as in the
    paper. With `use_driver`, a job that reads no data and only small factors is left to the driver.
    """
    outputs = lower(outputs, limits)
    alone = set() if limits.fused else _paper_steps([outputs[name] for name in steps])
    groups = schedule(outputs.values(), alone)
    return Plan(*Compiler(outputs, groups, limits, use_driver).compile())


def _paper_steps(roots: list[Expr]) -> set[str]:
    nodes = walk(roots)
    steps = [node for node in nodes if is_placed(node) and "operation" not in node.options]
    updates = [arg for node in steps for arg in node.args if is_placed(arg)]
    return {node.key for node in [*steps, *updates, *roots]}
