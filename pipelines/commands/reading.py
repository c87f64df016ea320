"""The options that say how to read --data."""

from dataclasses import fields
from typing import Any

import luigi

from matrixops.errors import Refusal
from matrixops.ingest import Reading
from tasks.parameters import Switch, Text, Whole


class ReadingOptions:
    """Plain strings, so that a mistake is refused in a line by run() and not by a traceback from Luigi."""

    columns = luigi.Parameter(
        "",
        description="ids, then the value, by name or position: user,item,rating or 1,2,3 or user,item,1.0; "
        "or id,body:words for raw text",
    )
    format = luigi.Parameter(
        "",
        description="entries, table, text for a document in each file, or a kind such as mtx or jsonl",
    )
    transpose = Switch(False, description="the samples are in the file's columns")
    variable = luigi.Parameter(
        "", description="the matrix in a .mat file, the layer in an .h5ad file, or the type of 10x features"
    )
    row_names = luigi.Parameter("", description="a file with one name for each row, before any --transpose")
    column_names = luigi.Parameter("", description="a file with one name for each column")
    weighting = luigi.Parameter("", description="tfidf (the default for raw text), lognorm, variance or none")
    encoding = luigi.Parameter("", description="of text that is not UTF-8, such as cp1252 or utf-16")
    delimiter = luigi.Parameter("", description="between fields: a character, tab or space")
    decimal = luigi.Parameter("", description="the decimal mark: point or comma")
    header = luigi.Parameter("", description="yes or no: whether the first line names the columns")
    index = luigi.Parameter("", description="yes or no: whether a table's first column names the rows")
    skip_lines = luigi.Parameter("0", description="lines to skip at the top of each text file")
    names = Text(description="files with an id and its name on each line: films.csv, or tag=tags.csv")
    drop_rows: Any = Text(description="leave out the rows whose id or name has this regular expression")
    drop_columns: Any = Text(description="the same for columns, such as '^(MT-|RP[SL])'")
    row_entries: Any = Text(description="keep the rows with at least so many entries, or with LOW:HIGH")
    row_sum: Any = Text(description="the same for a row's sum")
    column_entries: Any = Text(description="the same for a column's entries, such as 3 or 2:95%%")
    column_sum: Any = Text(description="the same for a column's sum")
    keep_columns: Any = Whole(description="fit only so many columns, the most overdispersed")
    partitions = Text(description="conditions on folders such as dt=2024-01-31: 'dt>=2024-01-01,region=eu'")
    stop_words: Any = Text(
        description="to leave out of raw text: english (default), none, or a file of words"
    )
    word_pairs: Any = Switch(description="also count each two words of raw text that follow each other")

    def reading(self) -> Reading:
        options = {field.name: getattr(self, field.name) for field in fields(Reading)}
        # A serving task leaves these two to its model by None.
        options = {
            name: v for name, v in options.items() if v is not None or name in ("transpose", "weighting")
        }
        if not str(self.skip_lines).isdecimal():
            raise Refusal(f"--skip-lines takes a number of lines, not {self.skip_lines!r}.")
        options["skip_lines"] = int(self.skip_lines)
        return Reading(**options)
