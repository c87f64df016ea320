"""What defines the numbers of a run, and how two runs differ."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from matrixops.errors import Refusal, flag
from matrixops.storage.paths import anchor, files_at

# Goes up in each release that changes a default. A run keeps the defaults of the edition that made it.
EDITION = 2
IN_MEMORY = "(in memory)"


class Record(TypedDict):
    """An identity as it is stored."""

    task: str
    settings: dict[str, Any]
    sources: dict[str, dict[str, Any]]
    edition: NotRequired[int]  # 1 if absent
    memory: NotRequired[int]  # the budget that a run began with


def edition_of(record: Record | None) -> int:
    return record.get("edition", 1) if record else EDITION


@dataclass(frozen=True)
class Input:
    """A file, a folder or data in memory, known by its contents."""

    path: str
    fingerprint: str | None  # None if it is not there
    _take: Callable[[], str] = field(compare=False)

    @classmethod
    def of(cls, source: Any, fingerprint: Callable[[], str]) -> Self:
        path = source if isinstance(source, str) else IN_MEMORY
        try:
            return cls(path, fingerprint(), fingerprint)
        except FileNotFoundError as error:
            if error.filename == path or (anchor(path) == path and not files_at(path).exists(path)):
                return cls(path, None, fingerprint)
            raise Refusal(f"{error.filename or error} does not exist.") from None

    def now(self) -> Self:
        """A file may have changed since it was first looked at."""
        return self if self.path == IN_MEMORY else self.of(self.path, self._take)


@dataclass(frozen=True)
class Identity:
    """Settings and inputs are keyed by their options' names."""

    task: str
    settings: dict[str, Any]
    inputs: dict[str, Input]
    implied: dict[str, Any] = field(default_factory=dict)  # for a record that is older than a setting

    def record(self) -> Record:
        sources = {name: {"path": i.path, "fingerprint": i.fingerprint} for name, i in self.inputs.items()}
        return {"task": self.task, "settings": self.settings, "sources": sources, "edition": EDITION}

    def require_inputs(self) -> None:
        for name, given in self.inputs.items():
            if given.fingerprint is None:
                raise Refusal(f"{flag(name)} {given.path} does not exist.")

    def confirm(self, *names: str) -> None:
        """Call once these inputs are read, so that a fingerprint never stands for other contents."""
        for name in names:
            if (given := self.inputs[name]).now().fingerprint not in (given.fingerprint, None):
                raise Refusal(
                    f"{flag(name)} {given.path} changed while it was being read. Run the command again."
                )

    def differences(self, record: Record) -> list[str]:
        if record["task"] != self.task:
            return [f"it is a run of {record['task']}, not {self.task}"]
        settings, stored = json.loads(json.dumps([self.settings, self.implied | record["settings"]]))
        found = [
            f"{flag(name)} was {_shown(stored.get(name))}, not {_shown(settings.get(name))}"
            for name in settings | stored
            if stored.get(name) != settings.get(name)
        ]
        for name, given in self.inputs.items():
            was = record["sources"].get(name, {"path": "not given", "fingerprint": None})
            if given.fingerprint is None and given.path != was["path"]:
                found.append(f"{flag(name)} was {was['path']}, and {given.path} does not exist")
            elif given.fingerprint not in (None, was["fingerprint"]):
                found.append(f"the contents of {flag(name)} {given.path} are not those it started with")
        return found + [f"{flag(name)} was given" for name in record["sources"].keys() - self.inputs.keys()]


def _shown(value: Any) -> str:
    return "not given" if value in (None, "") else str(value)
