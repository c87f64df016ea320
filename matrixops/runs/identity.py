"""What defines the numbers of a run, and how two runs differ."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matrixops.errors import Refusal, flag
from matrixops.storage.paths import files_at


@dataclass(frozen=True)
class Input:
    """An input, known by its contents."""

    path: str
    fingerprint: str | None  # None if it is not there

    @classmethod
    def of(cls, path: str, fingerprint: Callable[[], str]) -> "Input":
        try:
            return cls(path, fingerprint())
        except FileNotFoundError as error:
            if not files_at(path).exists(path):
                return cls(path, None)
            raise Refusal(f"{error.filename or error} does not exist.") from None


@dataclass(frozen=True)
class Identity:
    """What defines the numbers of a run. Settings and sources are keyed by their options' names."""

    task: str
    settings: dict[str, Any]
    sources: dict[str, Input]

    def differences(self, record: dict[str, Any]) -> list[str]:
        if record["task"] != self.task:
            return [f"it is a run of {record['task']}, not {self.task}"]
        settings = json.loads(json.dumps(self.settings))
        found = [
            f"{flag(name)} was {_shown(record['settings'].get(name))}, not {_shown(settings.get(name))}"
            for name in settings | record["settings"]
            if record["settings"].get(name) != settings.get(name)
        ]
        for name, source in self.sources.items():
            was = record["sources"].get(name, {"path": "not given", "fingerprint": None})
            if source.fingerprint is None and source.path != was["path"]:
                found.append(f"{flag(name)} was {was['path']}, and {source.path} does not exist")
            elif source.fingerprint not in (None, was["fingerprint"]):
                found.append(f"the contents of {flag(name)} {source.path} are not those it started with")
        return found + [f"{flag(name)} was given" for name in record["sources"].keys() - self.sources.keys()]


def _shown(value: Any) -> str:
    return "not given" if value in (None, "") else str(value)
