"""What the user says about an input, and what a model asks of it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from matrixops.errors import Refusal, flag

CHOICES = {
    "format": (
        "entries",
        "table",
        "mtx",
        "tns",
        "npy",
        "npz",
        "mat",
        "parquet",
        "h5ad",
        "h5",
        "jsonl",
        "svmlight",
        "text",
    ),
    "weighting": ("none", "tfidf", "lognorm", "variance"),
    "decimal": ("point", "comma"),
    "header": ("yes", "no"),
    "index": ("yes", "no"),
}
LIMITS = ("row_entries", "row_sum", "column_entries", "column_sum")
PATTERNS = ("drop_rows", "drop_columns")


@dataclass(frozen=True)
class Reading:
    """How to read an input. An empty string leaves the choice to the input itself."""

    columns: str = ""
    format: str = ""
    transpose: bool = False
    variable: str = ""
    row_names: str = ""
    column_names: str = ""
    weighting: str = ""
    encoding: str = ""
    delimiter: str = ""
    decimal: str = ""
    header: str = ""
    index: str = ""  # whether a table's first column names its rows
    skip_lines: int = 0
    names: str = ""  # files of ids and names, each perhaps after MODE=
    drop_rows: str = ""  # a regular expression
    drop_columns: str = ""
    row_entries: str = ""  # LOW:HIGH
    row_sum: str = ""
    column_entries: str = ""
    column_sum: str = ""
    keep_columns: int = 0
    partitions: str = ""  # conditions on their keys
    stop_words: Any = ""  # english, none, a file, or the words themselves
    word_pairs: bool = False

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            if (value := getattr(self, option)) and value not in choices:
                raise Refusal(f"--{option} takes {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}.")
        try:
            "text".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise Refusal(f"--encoding {self.encoding} is unknown. Try cp1252 or utf-16.") from None
        for option in LIMITS:
            bounds(self, option, 1)
        for option in PATTERNS:
            try:
                re.compile(pattern := getattr(self, option))
            except re.error as error:
                raise Refusal(f"{flag(option)} {pattern} is no regular expression: {error}.") from None
        if self.keep_columns < 0:
            raise Refusal(f"--keep-columns takes a number of columns, not {self.keep_columns}.")

    @property
    def has_limits(self) -> bool:
        return any(getattr(self, option) for option in LIMITS)

    @property
    def stop_words_file(self) -> str:
        is_file = isinstance(self.stop_words, str) and self.stop_words not in ("english", "none")
        return self.stop_words if is_file else ""

    @property
    def name_files(self) -> list[tuple[str, str]]:
        """The mode, if it is given, and the file, for each part of --names."""
        found = (re.fullmatch(r"(?:([^=/]+)=)?(.+)", part.strip()) for part in self.names.split(","))
        return [(match[1] or "", match[2]) for match in found if match]

    @property
    def settings(self) -> dict[str, object]:
        """For a run's identity, in which files of names count by their contents and not their paths."""
        given = {name: "given" for name in ("row_names", "column_names") if getattr(self, name)}
        given |= {"stop_words": "given"} if self.stop_words_file else {}
        return vars(self) | given | {"names": ",".join(mode or "given" for mode, _ in self.name_files)}


def bounds(reading: Reading, option: str, whole: int) -> tuple[float | None, float | None]:
    """The least and the most that one of LIMITS allows. A percentage is of the `whole`."""
    text, number = (
        getattr(reading, option),
        r"(-?\d+\.?\d*(?:e\d+)?" + ("%?)?" if "entries" in option else ")?"),
    )
    if not (match := re.fullmatch(f"{number}(?::{number})?", str(text))):
        raise Refusal(f"{flag(option)} takes LOW, LOW:HIGH or :HIGH, such as 200:5000, not {text!r}.")
    low, high = (
        end and (float(end[:-1]) * whole / 100 if "%" in end else float(end)) for end in match.groups()
    )
    return low, high  # type: ignore[return-value]


@dataclass(frozen=True)
class Needs:
    """Where absent cells are "zero", duplicates are summed. Where "missing", every entry is an observation.

    "undecided" keeps the input as it is, so that either kind of model can read the result later.
    """

    model: str = ""
    nonnegative: bool = False
    absent: Literal["zero", "missing", "undecided"] = "zero"
    tensors: bool = False
    pairs: bool = False  # two ids with no value will do, and count as 1
    blanks_are_zeros: bool = False  # otherwise a table's blank is refused, where absent cells are zeros
