"""What the user says about an input, and what a model asks of it."""

from dataclasses import dataclass
from typing import Literal

from matrixops.errors import Refusal

CHOICES = {
    "format": ("entries", "table", "mtx", "tns", "npy", "npz", "mat", "parquet", "h5ad"),
    "weighting": ("tfidf", "lognorm"),
    "decimal": ("point", "comma"),
    "header": ("yes", "no"),
    "index": ("yes", "no"),
}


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

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            if (value := getattr(self, option)) and value not in choices:
                raise Refusal(f"--{option} takes {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}.")
        try:
            "text".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise Refusal(f"--encoding {self.encoding} is unknown. Try cp1252 or utf-16.") from None

    @property
    def settings(self) -> dict[str, object]:
        """For a run's identity, in which files of names count by their contents and not their paths."""
        return vars(self) | {name: "given" for name in ("row_names", "column_names") if getattr(self, name)}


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
