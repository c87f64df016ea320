"""Luigi parameters that may be left out, and that tell a typing mistake in one line."""

from typing import Any

import luigi
from luigi.cmdline_parser import CmdlineParser

from matrixops.errors import flag
from matrixops.storage.paths import location


class _Number:
    expected: str

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)  # type: ignore[misc]
        self.option = flag(name)

    def parse(self, text: str) -> Any:
        try:
            return super().parse(text)  # type: ignore[misc]
        except ValueError:
            if CmdlineParser.get_instance() is None:
                raise
            raise SystemExit(f"error: {self.option} takes {self.expected}, not {text!r}.") from None


class Whole(_Number, luigi.OptionalIntParameter):
    expected = "a whole number"


class Real(_Number, luigi.OptionalFloatParameter):
    expected = "a number"

    def normalize(self, value: Any) -> float | None:
        return None if value is None else float(value)  # 1 and 1.0 would be two tasks


class Text(luigi.OptionalParameter):
    def normalize(self, value: Any) -> str | None:
        return None if value is None else str(value)


class Location(luigi.OptionalParameter):
    """A local path or an hdfs:// URL."""

    def normalize(self, value: Any) -> str | None:
        return location(value) if value else None
