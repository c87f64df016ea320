"""Luigi parameters that may be left out, and that tell a typing mistake in one line."""

import json
from typing import Any

import luigi

from matrixops.errors import flag
from matrixops.storage.paths import location, locations
from tasks.luigi_internals import console


class _Checked:
    """Refuses text that cannot be parsed, by the option's name."""

    expected: str

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)  # type: ignore[misc]
        self.option = flag(name)

    def parse(self, text: str | None) -> Any:
        try:
            return super().parse(text)  # type: ignore[misc]
        except ValueError:
            if not console.parser():
                raise
            raise SystemExit(f"error: {self.option} takes {self.expected}, not {text!r}.") from None


class Whole(_Checked, luigi.OptionalIntParameter):
    expected = "a whole number"


class Real(_Checked, luigi.OptionalFloatParameter):
    expected = "a number"

    def normalize(self, value: Any) -> float | None:
        return None if value is None else float(value)  # 1 and 1.0 would be two tasks


class Switch(_Checked, luigi.OptionalBoolParameter):
    """Takes `--name`, `--name true` and `--name false`."""

    expected = "true or false"
    parsing = luigi.BoolParameter.EXPLICIT_PARSING

    def normalize(self, value: Any) -> bool | None:
        return self.parse(value) if value is None or isinstance(value, str) else bool(value)


class Text(luigi.OptionalParameter):
    def normalize(self, value: Any) -> str | None:
        return None if value is None else str(value)


class Location(console.Once):
    """A local path or an hdfs:// URL."""

    def normalize(self, value: Any) -> str | None:
        return location(value) if value else None


class Parts(console.Appended):
    """One input in one or more places: the option given again, or a list in Python."""

    def parse(self, text: Any) -> Any:
        return text or None

    def normalize(self, value: Any) -> str | None:
        return (locations if isinstance(value, list | tuple) else location)(value) if value else None


class _Repeated(console.Appended):
    """One value, or a tuple if it is given several times. In luigi.cfg that is a JSON list."""

    def parse(self, text: Any) -> Any:
        parse = super().parse
        if isinstance(text, list) and len(text) == 1:  # luigid's command to re-run gives that list, too
            (text,) = text
        several = json.loads(text) if isinstance(text, str) and text.startswith('["') else text
        return list(map(parse, several)) if isinstance(several, list) else parse(text)

    def serialize(self, value: Any) -> str:
        serialize = super().serialize
        return json.dumps(list(map(serialize, value))) if isinstance(value, tuple) else serialize(value)

    def normalize(self, value: Any) -> Any:
        given = value if isinstance(value, list | tuple) else [value]
        several = tuple(map(super().normalize, (None if each == "" else each for each in given)))
        return several if len(several) > 1 else next(iter(several), None)


class Locations(_Repeated, Location):
    pass


class Reals(_Repeated, Real):
    pass


class Texts(_Repeated, Text):
    pass
