"""The options that say how to read --data."""

from dataclasses import fields

import luigi

from matrixops.errors import Refusal
from matrixops.ingest import Reading
from tasks.parameters import Switch


class ReadingOptions:
    """Plain strings, so that a mistake is refused in a line by run() and not by a traceback from Luigi."""

    columns = luigi.Parameter(
        "", description="ids, then the value, by name or position: user,item,rating or 1,2,3 or user,item,1.0"
    )
    format = luigi.Parameter(
        "",
        description="entries or table; or mtx, tns, npy, npz, mat, parquet or h5ad, whatever the extension",
    )
    transpose = Switch(False, description="the samples are in the file's columns")
    variable = luigi.Parameter("", description="the matrix in a .mat file, or the layer in an .h5ad file")
    row_names = luigi.Parameter("", description="a file with one name for each row, before any --transpose")
    column_names = luigi.Parameter("", description="a file with one name for each column")
    weighting = luigi.Parameter("", description="tfidf for documents, lognorm for cells")
    encoding = luigi.Parameter("", description="of text that is not UTF-8, such as cp1252 or utf-16")
    delimiter = luigi.Parameter("", description="between fields: a character, tab or space")
    decimal = luigi.Parameter("", description="the decimal mark: point or comma")
    header = luigi.Parameter("", description="yes or no: whether the first line names the columns")
    index = luigi.Parameter("", description="yes or no: whether a table's first column names the rows")
    skip_lines = luigi.Parameter("0", description="lines to skip at the top of each text file")

    def reading(self) -> Reading:
        options = {field.name: getattr(self, field.name) for field in fields(Reading)}
        if not str(self.skip_lines).isdecimal():
            raise Refusal(f"--skip-lines takes a number of lines, not {self.skip_lines!r}.")
        options["skip_lines"] = int(self.skip_lines)
        return Reading(**options)
