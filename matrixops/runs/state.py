"""Where a fit stands: the addresses of its factors, and its history."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from matrixops.storage.stores import Stored


@dataclass(frozen=True)
class State:
    step: int  # iterations done, or subepochs
    factors: dict[str, Stored]
    modes: dict[str, tuple[str, int]]  # whose ids a factor's rows have: a matrix's description, and a mode
    history: tuple[float, ...] = ()  # the objective after each iteration; the last may be yet to come
    carried: dict[str, Stored] = field(default_factory=dict)  # what else the next step reads
    notes: dict[str, Any] = field(default_factory=dict)  # the solver's own plain data

    @property
    def values(self) -> list[Stored]:
        return [*self.factors.values(), *self.carried.values()]

    @property
    def folders(self) -> set[str]:
        return {stored.folder for stored in self.values}

    def to_json(self) -> dict[str, Any]:
        return asdict(replace(self, history=())) | {"history": self.history}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        stored = {part: {k: Stored(**v) for k, v in fields[part].items()} for part in ("factors", "carried")}
        modes = {name: tuple(mode) for name, mode in fields["modes"].items()}
        history = tuple(fields["history"])
        return cls(fields["step"], stored["factors"], modes, history, stored["carried"], fields["notes"])
