"""Writes each scheduled group of nodes as a job, and keeps track of where its outputs will be."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import xxhash

from matrixops.expressions import Axis, Expr, label
from matrixops.graph import walk
from matrixops.job import Job, reference
from matrixops.kernels import dense, products
from matrixops.phases import Limits, Phase, origin, small_sources
from matrixops.planning import evaluation, transposition
from matrixops.planning.schedule import MAP, REDUCE, Group
from matrixops.storage.stores import Stored

PRODUCTS = {reference(dense.matmul), reference(products.gather), reference(products.sample)}


class Compiler:
    def __init__(
        self, outputs: dict[str, Expr], groups: list[Group], limits: Limits, use_driver: bool
    ) -> None:
        self.outputs, self.groups, self.limits, self.use_driver = outputs, groups, limits, use_driver
        self.names = {node.key: name for name, node in outputs.items() if node.kind != "input"}
        self.factor_names = {key: name for key, name in self.names.items() if name.isidentifier()}
        self.smalls = [
            node for node in outputs.values() if node.is_small and node.kind not in ("input", "sum")
        ]
        self.stored: dict[str, Stored] = {}
        self.last_reader = {node.key: i for i, group in enumerate(groups) for node in _uses(group.members)}
        closing = walk(self.smalls, lambda node: node.kind == "sum")
        self.last_reader |= {node.key: len(groups) for node in [*outputs.values(), *closing]}

    def compile(self) -> tuple[tuple[Job, ...], dict[str, Stored | str]]:
        """The jobs, and where each output will be."""
        jobs = [job for number, group in enumerate(self.groups) for job in self._jobs(number, group)]
        sums = [node for node in self.outputs.values() if node.kind == "sum" and node.is_small]
        if smalls := self.smalls + [node for node in sums if self.stored[node.key].blocks > 1]:
            jobs.append(self._closing_job(smalls))
        results = {n: v.symbol if v.kind == "input" else self.stored[v.key] for n, v in self.outputs.items()}
        return tuple(jobs), results

    def _jobs(self, number: int, group: Group) -> Iterator[Job]:
        kept = {node.key: node for node in group.members if self.last_reader[node.key] > number}
        root = group.nodes[MAP][-1]
        if root.kind == "transpose":
            yield self._named(self._transposition(root), root.args, kept.values())
            return
        mapping = Phase(group.axes[MAP], group.nodes[MAP], [], kept, self.limits)
        reducing = Phase(group.axes[REDUCE], group.nodes[REDUCE], mapping.sums, kept, self.limits)
        reads = [*mapping.reads, *reducing.reads]
        job = self._pass(_kind(group), number, mapping, reducing)
        job = replace(
            job, label=self._label(kept.values()), on_driver=self._suits_driver([*reads, *kept.values()])
        )
        if job.kind != "MM2":
            yield self._named(job, reads, kept.values(), shared=reducing.sums)
            return
        product = replace(job, kind="MM2Product", mapper=reference(evaluation.spill), reducer=None, keys=0)
        yield (product := self._named(product, reads, []))
        summation = replace(job, kind="MM2Summation", mapper=reference(evaluation.replay))
        yield replace(self._named(summation, [], kept.values()), inputs={evaluation.PARTIAL: product.folder})

    def _pass(self, kind: str, number: int, mapping: Phase, reducing: Phase) -> Job:
        assert mapping.axis
        # A block can be freed as it is read only if no other call will ask for it.
        uses = [node.key for phase in (mapping, reducing) for node in phase.reads]
        blocks = [node.key for phase in (mapping, reducing) for node in phase.blocks]
        last = [key for key in blocks if self.last_reader[key] == number and uses.count(key) == 1]
        arguments = {"map": self._program(mapping), "reduce": self._program(reducing), "last": last}
        peak = max(mapping.peak, reducing.peak)
        job = Job(
            kind, "", "", reference(evaluation.mapper), mapping.axis.blocks, arguments=arguments, peak=peak
        )
        if not mapping.sums:
            return job
        return replace(
            job,
            combiner=reference(evaluation.combine),
            reducer=reference(evaluation.reducer),
            keys=reducing.axis.blocks if reducing.axis else 1,
        )

    def _transposition(self, node: Expr) -> Job:
        columns, rows = node.shape
        assert isinstance(rows, Axis) and isinstance(columns, Axis)
        data = origin(node)
        return Job(
            kind="Transpose",
            label=self._label([node]),
            folder="",
            mapper=reference(transposition.split),
            maps=rows.blocks,
            reducer=reference(transposition.join),
            keys=columns.blocks,
            arguments={"rows": rows.cuts, "columns": columns.cuts, "writes": node.key},
            peak=2 * data.entry_bytes * data.block_entries(min(rows.blocks, columns.blocks)),
        )

    def _closing_job(self, smalls: list[Expr]) -> Job:
        """Small outputs need no pass, so the driver computes them, unless the paper has a job for them."""
        phase = Phase(None, smalls, [], {node.key for node in smalls}, self.limits)
        updates = not self.limits.fused and any(node.shape != (1, 1) for node in smalls)
        job = Job("Update" if updates else "Collect", self._label(smalls), "", reference(evaluation.close), 1)
        job = replace(job, arguments={"map": self._program(phase)}, peak=phase.peak, on_driver=not updates)
        return self._named(job, phase.reads, smalls)

    def _program(self, phase: Phase) -> dict[str, object]:
        return phase.program(self.names, {key: stored.blocks for key, stored in self.stored.items()})

    def _label(self, nodes: Iterable[Expr]) -> str:
        labels = (self.factor_names.get(node.key) or label(node, self.factor_names) for node in nodes)
        return ", ".join(dict.fromkeys(labels))[:120]

    def _suits_driver(self, nodes: list[Expr]) -> bool:
        return self.use_driver and all(not node.is_data and self.limits.broadcasts(node) for node in nodes)

    def _named(
        self, job: Job, reads: Iterable[Expr], kept: Iterable[Expr], shared: Iterable[Expr] = ()
    ) -> Job:
        """Name the job's folder after its content. Each reducer stores its own share of a `shared` sum."""
        reads, kept, in_shares = list(reads), list(kept), {node.key for node in shared}
        inputs = {n.key: n.symbol if n.kind == "input" else self.stored[n.key].folder for n in reads}
        names = {node.key: self.names.get(node.key, node.key) for node in [*reads, *kept]}
        arguments = {"last": []} | job.arguments | {"names": names}
        digest = xxhash.xxh3_64_hexdigest(json.dumps([job.kind, arguments, inputs]).encode())[:10]
        words = re.findall(r"[A-Za-z0-9]+", f"{job.kind} {job.label.replace('^T', 't')}")
        folder = f"{'-'.join(words)[:40].strip('-')}-{digest}"
        for node in kept:
            rows = node.shape[0]
            blocks = rows.blocks if isinstance(rows, Axis) else job.keys if node.key in in_shares else 1
            self.stored[node.key] = Stored(folder, names[node.key], blocks)
        return replace(job, folder=folder, inputs=inputs, arguments=arguments)


def _kind(group: Group) -> str:
    root = group.nodes[MAP][-1]
    if group.shared:
        return "Pass"
    if root.kind == "sum":
        return "MM3" if root.is_small else "MM2"
    return "MM1" if root.function in PRODUCTS else "Update"


def _uses(nodes: list[Expr]) -> list[Expr]:
    return [*nodes, *(arg for node in nodes for arg in node.args), *small_sources(nodes)]
