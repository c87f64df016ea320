"""A model declares each option once, as a field. Its tasks and its estimator are made from those."""

import math
from dataclasses import MISSING, dataclass, field, fields, replace
from itertools import count
from typing import Any, get_args, get_type_hints

from matrixops.errors import Refusal, flag


@dataclass(frozen=True)
class Option:
    help: str = ""
    low: float | None = None
    high: float = math.inf
    positive: bool = False
    choices: tuple[str, ...] = ()
    is_path: bool = False
    repeats: bool = False  # it may be given several times, and is then a tuple
    in_estimator: bool = True
    default: Any = None
    type: Any = None

    def check(self, name: str, value: Any) -> None:
        """None leaves an option to the data."""
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise Refusal(f"{flag(name)} is {' or '.join(self.choices)}, not {value}.")
        if self.positive and not 0 < value < math.inf:
            raise Refusal(f"{flag(name)} must be above 0, not {value}.")
        if self.low is not None:
            check_range(name, value, self.low, self.high)


_found: dict[type, dict[str, Option]] = {}


def each_of(value: Any) -> list[Any]:
    """The values of an option that repeats. A list of lists is one table."""
    is_several = isinstance(value, list | tuple) and not any(isinstance(each, list | tuple) for each in value)
    return [
        None if isinstance(each, str) and not each else each for each in (value if is_several else [value])
    ]


def numbered(name: str, value: Any) -> dict[str, Any]:
    """The values that are given, as NAME, NAME_2, NAME_3..."""
    names = (name + f"_{number}" * (number > 1) for number in count(1))
    return {key: each for key, each in zip(names, each_of(value), strict=False) if each is not None}


def option(default: Any, help: str, **limits: Any) -> Any:
    """A field. `limits` are those of Option."""
    return field(default=default, metadata={Option: Option(help, **limits)})


def options_of(kind: type[Any]) -> dict[str, Option]:
    """A subclass that only gives a field another default keeps its help and its limits."""
    if not (base := kind.__base__) or kind in _found:
        return _found.get(kind, {})
    inherited = options_of(base)
    if "__dataclass_fields__" not in vars(kind):  # a user's rule need not be decorated
        members = {*dir(base), *getattr(base, "__dataclass_fields__", ())} - inherited.keys()  # as `factors`
        own = vars(kind).get("__annotations__", {})
        kind.__annotations__ = {name: hint for name, hint in own.items() if name not in members}
        dataclass(frozen=True, kw_only=True)(kind)
    hints, found = get_type_hints(kind), {}
    for each in fields(kind):
        declared = each.metadata.get(Option) or inherited.get(each.name, Option())
        types = [hint for hint in get_args(hints[each.name]) if hint is not type(None)]
        plain = types[0] if type(None) in get_args(hints[each.name]) else hints[each.name]
        default = None if each.default is MISSING else each.default
        found[each.name] = replace(declared, default=default, type=plain)
    return _found.setdefault(kind, found)


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is None or not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise Refusal(f"{flag(name)} must be {bounds}, not {value}.")
