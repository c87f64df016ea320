"""Raw text as counts of words. A word is two or more letters, digits or marks, in lower case."""

import runpy
import unicodedata
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from matrixops.arrow import to_arrow
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.lines import Text

BETWEEN_WORDS = r"[^\pL\pM\pN_]+"
# Cutting at ASCII's own marks goes at the speed of a copy. Only the distinct pieces need Unicode's rules.
PLAIN = bytes(
    n if n > 127 else ord(chr(n).lower() if chr(n).isalnum() or chr(n) == "_" else " ") for n in range(256)
)


def stop_words(reading: Reading) -> list[str]:
    if not isinstance(given := reading.stop_words, str):
        texts = list(given)
    elif reading.stop_words_file:
        with Text(given, reading.encoding or "utf-8").open() as file:
            texts = [file.read()]
    elif given == "none":
        return []
    else:
        # Importing scikit-learn for its list would take longer than counting the words of most inputs.
        package = Path(str(find_spec("sklearn").origin)).parent  # type: ignore[union-attr]
        texts = list(runpy.run_path(str(package / "feature_extraction/_stop_words.py"))["ENGLISH_STOP_WORDS"])
    return sorted(_in_order(_strings(texts), [])[2].to_pylist())


def count_words(
    texts: Any, stop: Sequence[str], pairs: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
    """For each word in each text: the text's number, the word's code, and its count. Then the words."""
    owners, codes, words = _in_order(texts, stop)
    if pairs:
        is_pair, size = owners[1:] == owners[:-1], max(len(words), 1)
        distinct, found = np.unique((codes[:-1] * np.int64(size) + codes[1:])[is_pair], return_inverse=True)
        halves = (words.take(to_arrow(half)) for half in np.divmod(distinct, size))
        owners, codes = np.append(owners, owners[1:][is_pair]), np.append(codes, len(words) + found)
        words = pa.concat_arrays([words, pc.binary_join_element_wise(*halves, _strings([" "])[0])])
    bits = len(words).bit_length()
    cells, counts = np.unique(owners << bits | codes, return_counts=True)
    return cells >> bits, (cells & (2**bits - 1)).astype(np.int32), counts, words


def _in_order(texts: Any, stop: Sequence[str]) -> tuple[np.ndarray, np.ndarray, Any]:
    """The text and the code of each word as it comes, and the words."""
    texts = texts.cast(pa.large_string())
    texts = pa.concat_arrays([texts.fill_null("") if texts.null_count else texts])  # which drops any offset
    _, offsets, data = texts.buffers()
    plain = pa.LargeStringArray.from_buffers(
        len(texts), offsets, pa.py_buffer(data.to_pybytes().translate(PLAIN))
    )
    cut = pc.ascii_split_whitespace(plain)
    owners = np.repeat(np.arange(len(texts)), np.diff(np.from_dlpack(cut.offsets)))
    pieces = cut.flatten().dictionary_encode()
    sizes, words = _words_of(pieces.dictionary, stop)
    firsts, found = np.cumsum(sizes) - sizes, np.from_dlpack(pieces.indices).view(np.int32)
    with_words = np.flatnonzero((sizes > 0).take(found))
    owners, found = owners.take(with_words), found.take(with_words)
    places = firsts.take(found)
    if sizes.max(initial=0) > 1:
        counts = sizes.take(found)
        places = np.repeat(places - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        owners = np.repeat(owners, counts)
    return owners, np.from_dlpack(words.indices).take(places), words.dictionary


def _words_of(pieces: Any, stop: Sequence[str]) -> tuple[np.ndarray, Any]:
    """How many words each piece has, and all of them, encoded."""
    is_other = pc.invert(pc.string_is_ascii(pieces))
    others = [unicodedata.normalize("NFKC", piece).lower() for piece in pieces.filter(is_other).to_pylist()]
    cut = pc.split_pattern_regex(pc.replace_with_mask(pieces, is_other, _strings(others)), BETWEEN_WORDS)
    words = cut.flatten()
    is_stop = np.from_dlpack(pc.is_in(words, _strings(stop)).cast(pa.uint8()))
    kept = np.flatnonzero((np.from_dlpack(pc.utf8_length(words)) > 1) & (is_stop == 0))
    sizes = np.bincount(np.from_dlpack(pc.list_parent_indices(cut))[kept], minlength=len(pieces))
    return sizes, words.take(to_arrow(kept)).dictionary_encode()


def _strings(texts: Sequence[str]) -> Any:
    return to_arrow(np.array(texts, object))
