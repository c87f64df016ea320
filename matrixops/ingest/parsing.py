"""First step: read the input into chunks, and take notes on each."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.budget import Budget
from matrixops.ingest import rows
from matrixops.ingest.source import Chunk, OpenedInput
from matrixops.job import Context, Job, Runner, reference, resolve
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.paths import anchor, files_at
from matrixops.storage.stores import Write

SAMPLES = 64  # cells of each chunk, from which the sort's buckets are drawn


def parse(runner: Runner, source: OpenedInput, folder: str) -> list[dict[str, Any]]:
    """Writes `chunk-PART` and `labels-PART` blocks. Returns the notes on every chunk, in order."""
    size = Budget(runner.memory).chunk
    if not source.chunks:
        arguments = {"reader": source.reader, "setup": source.setup, "parts": source.parts, "size": size}
        job = Job(
            "Parse",
            "the input",
            folder,
            reference(parse_part),
            len(source.parts),
            inputs={"X": source.blocks} if source.blocks else {},
            arguments=arguments,
            peak=16 * size,
            on_driver=not files_at(anchor(source.name)).reaches_cluster,
        )
        runner.run([job])
    elif not runner.store.has(folder):
        with runner.store.publish(folder) as write:
            _keep(write, 0, source.chunks(2 * size))
    parts = [blocks.to_json(runner.store.read(folder, "notes", n)) for n in range(len(source.parts) or 1)]
    return [notes for part in parts for notes in part["chunks"]]


def parse_part(context: Context, part: int) -> None:
    given = context.arguments
    _keep(context.write, part, resolve(given["reader"])(given["setup"], given["parts"][part], given["size"]))


def _keep(write: Write, part: int, chunks: Iterable[Chunk]) -> None:
    notes = []
    for index, chunk in enumerate(chunks):
        write(f"chunk-{part}", index, chunk.block)
        if chunk.labels:
            write(f"labels-{part}", index, _pack_labels(chunk.labels))
        notes.append({"part": part, "index": index, **_describe(chunk)})
    write("notes", part, blocks.from_json({"chunks": notes}))


def _describe(chunk: Chunk) -> dict[str, Any]:
    block, count = chunk.block, chunk.block["values"].size
    notes: dict[str, Any] = {"entries": count, "lines": chunk.lines or count, "unlisted": chunk.unlisted}
    notes["strings"] = [mode for mode, labels in chunk.labels.items() if not isinstance(labels, np.ndarray)]
    sampled = np.arange(SAMPLES if count else 0) * count // SAMPLES
    notes["sample"] = np.stack(rows.cells(block, sampled)[:2]).tolist()
    if not rows.is_entries(block):
        return notes | {"rows": rows.height(block)}
    if count and not chunk.labels:
        indices = rows.unpack(block)[0]
        notes |= {"low": [int(i.min()) for i in indices], "high": [int(i.max()) for i in indices]}
    return notes


def _pack_labels(labels: dict[int, Any]) -> Block:
    import pyarrow as pa

    block = {}
    for mode, found in labels.items():
        if isinstance(found, np.ndarray):
            block[f"numbers-{mode}"] = found
        else:
            _, offsets, text = pa.concat_arrays([found]).buffers()  # a copy has no offset of its own
            block[f"offsets-{mode}"] = np.frombuffer(offsets, np.int64, len(found) + 1)
            block[f"text-{mode}"] = np.frombuffer(text, np.uint8)
    return block


def labels_as_strings(block: Block, mode: int) -> Any:
    import pyarrow as pa

    if f"numbers-{mode}" in block:
        return to_arrow(block[f"numbers-{mode}"]).cast(pa.large_string())
    offsets, text = block[f"offsets-{mode}"], block[f"text-{mode}"]
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
