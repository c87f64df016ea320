"""Lazy, shape-checked matrix expressions, in which update rules are written.

A dimension is an `Axis`, which is long and cut into blocks, or a small int such as the rank. That gives three
sorts of matrix: data (axis by axis), tall (axis by int) and small (int by int; a scalar is 1 by 1).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import xxhash

from matrixops.budget import format_size
from matrixops.errors import Refusal
from matrixops.job import reference
from matrixops.kernels import dense, entrywise, products
from matrixops.matrix import Matrix


@dataclass(frozen=True)
class Axis:
    """A long dimension, and where it is cut into blocks."""

    cuts: tuple[int, ...]

    def __int__(self) -> int:
        return self.cuts[-1]

    @property
    def blocks(self) -> int:
        return len(self.cuts) - 1


Shape = tuple[Axis | int, Axis | int]
Kind = Literal[
    "input",  # stored under a name
    "rows",  # the row numbers of an axis
    "apply",  # a function of the same rows of each argument
    "sum",  # a function whose results add up over the rows of its arguments
    "product",  # data times tall; the planner makes it an apply or a sum
    "view",  # the transpose of data or of a tall matrix, which costs nothing
    "transpose",  # the transpose of data, stored by its own rows
    "outer",  # tall times tall^T, which exists only at the entries of data
]


def _operator(operation: str, symbol: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: elementwise(operation, symbol, *((b, a) if reflected else (a, b)))


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    kind: Kind
    shape: Shape
    dtype: str
    symbol: str  # for people: a name, or a template over the arguments
    args: tuple[Expr, ...] = ()
    function: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    whole: tuple[int, ...] = ()  # positions of tall arguments whose every row is needed
    varies: bool = False  # between iterations
    matrix: Matrix | None = None  # the description of input data
    key: str = field(init=False)  # equal expressions have equal keys, so they are computed once

    __array_ufunc__ = None  # NumPy's scalars and arrays then defer to our operators
    __hash__ = object.__hash__  # since == compares entries

    def __post_init__(self) -> None:
        name = self.symbol if self.kind == "input" else ""
        content = (self.kind, name, self.shape, self.dtype, self.function, self.options, self.whole)
        text = repr((content, [arg.key for arg in self.args]))
        object.__setattr__(self, "key", xxhash.xxh3_64_hexdigest(text.encode()))
        if self.args:
            object.__setattr__(self, "varies", any(arg.varies for arg in self.args))

    def __repr__(self) -> str:
        return f"{label(self)} ({int(self.shape[0]):,} x {int(self.shape[1]):,})"

    def __bool__(self) -> bool:
        raise Refusal(f"A rule cannot branch on {self}, which has no values yet. Multiply by a comparison.")

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise Refusal(f"NumPy cannot read {self}, which has no values yet. Call NumPy through rowwise().")

    @property
    def is_small(self) -> bool:
        return not any(isinstance(dimension, Axis) for dimension in self.shape)

    @property
    def is_data(self) -> bool:
        return all(isinstance(dimension, Axis) for dimension in self.shape)

    @property
    def nbytes(self) -> int:
        """If it were dense."""
        return int(self.shape[0]) * int(self.shape[1]) * np.dtype(self.dtype).itemsize

    @property
    def T(self) -> Expr:
        shape = self.shape[::-1]
        if self.shape == (1, 1):
            return self
        if self.is_small:
            return rowwise(entrywise.transpose, self, shape=shape, symbol="{}^T")
        if self.kind == "outer":
            return self.args[1] @ self.args[0].T
        if self.kind == "view":
            return self.args[0]
        return Expr("view", shape, self.dtype, "{}^T", (self,), matrix=self.matrix)

    def astype(self, dtype: str) -> Expr:
        if self.dtype == dtype:
            return self
        if self.kind == "view":
            return self.T.astype(dtype).T
        if self.kind == "outer":
            return self.args[0].astype(dtype) @ self.args[1].astype(dtype).T
        cast = reference(entrywise.cast)
        return Expr("apply", self.shape, dtype, "{}", (self,), cast, {"dtype": dtype}, matrix=self.matrix)

    def sum(self, axis: int | None = None) -> Expr:
        """Like NumPy's, with keepdims=True."""
        if axis not in (None, 0, 1, -1, -2):
            raise Refusal(f"Cannot sum {self} over axis {axis!r}. Give 0, 1 or no axis.")
        axis = None if axis is None else int(axis) % 2
        if self.kind == "outer":
            raise _dense(self)
        if self.is_data and axis is not None:
            return self @ ones(self.shape[1], 1, self.dtype) if axis else self.T.sum(1).T
        if self.kind == "view":
            return self.T.sum(axis if axis is None else 1 - axis).T
        shape = (self.shape[0] if axis == 1 else 1, self.shape[1] if axis == 0 else 1)
        if self.is_small or axis == 1:
            return rowwise(entrywise.sum_small, self, shape=shape, symbol="sum({})", axis=axis)
        if axis == 0:
            return summed(entrywise.add_columns, self, shape=shape, symbol="sum({})")
        if _is(self, "multiply"):
            return summed(entrywise.add_inner, *self.args, shape=shape, symbol="<{}, {}>")
        return summed(entrywise.add_all, self, shape=shape, symbol="sum({})")

    def __matmul__(self, other: Operand) -> Expr:
        return _matmul(self, lift(other))

    def __rmatmul__(self, other: Operand) -> Expr:
        return _matmul(lift(other), self)

    def __add__(self, other: Operand) -> Expr:
        return self if _is_zero(other) else elementwise("add", "({} + {})", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return self if _is_zero(other) else elementwise("subtract", "({} - {})", self, other)

    def __neg__(self) -> Expr:
        return elementwise("negative", "-{}", self)

    def __abs__(self) -> Expr:
        return elementwise("absolute", "|{}|", self)

    def __mul__(self, other: Operand) -> Expr:
        if isinstance(other, Expr) and _is(other, "sqrt") and _is(other.args[0], "divide"):
            return elementwise("root_update", "({} * sqrt({} / {}))", self, *other.args[0].args)
        return elementwise("multiply", "({} * {})", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        if _is(self, "multiply"):
            return elementwise("update", "({} * {} / {})", *self.args, other)
        return elementwise("divide", "({} / {})", self, other)

    __radd__ = __add__
    __rmul__ = __mul__
    __rsub__ = _operator("subtract", "({} - {})", reflected=True)
    __rtruediv__ = _operator("divide", "({} / {})", reflected=True)
    __pow__ = _operator("power", "{}^{}")
    __rpow__ = _operator("power", "{}^{}", reflected=True)
    __lt__ = _operator("less", "({} < {})")
    __le__ = _operator("less_equal", "({} <= {})")
    __gt__ = _operator("greater", "({} > {})")
    __ge__ = _operator("greater_equal", "({} >= {})")
    __eq__ = _operator("equal", "({} == {})")  # type: ignore[assignment]
    __ne__ = _operator("not_equal", "({} != {})")  # type: ignore[assignment]


Operand = Expr | float | np.ndarray


def data(name: str, matrix: Matrix) -> Expr:
    """A stored matrix. A tensor appears as its first two modes, for functions that know better."""
    return Expr("input", (Axis(matrix.cuts[0]), Axis(matrix.cuts[1])), matrix.dtype, name, matrix=matrix)


def stored(name: str, shape: Shape, dtype: str, varies: bool = True) -> Expr:
    """A stored factor. Small matrices are always float64."""
    dtype = dtype if isinstance(shape[0], Axis) else "float64"
    return Expr("input", shape, dtype, name, varies=varies)


def row_numbers(axis: Axis | int) -> Expr:
    """Reaches a function as a `range`."""
    return Expr("rows", (axis, 1), "float32", "i")  # the narrowest dtype, so that it widens nothing


def lift(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    array = np.atleast_2d(np.asarray(value, np.float64))
    if array.ndim > 2:
        raise Refusal(f"A constant is a number or a matrix, not an array of shape {array.shape}.")
    symbol = f"{array.item():g}" if array.size == 1 else "C"
    return rowwise(
        entrywise.literal, shape=(len(array), array.shape[1]), symbol=symbol, values=array.tolist()
    )


def uniform(shape: Shape, dtype: str, *seed: int) -> Expr:
    """Random numbers on [0, 1)."""
    dtype = dtype if isinstance(shape[0], Axis) else "float64"
    options = {"width": shape[1], "seed": list(seed), "dtype": dtype}
    return Expr(
        "apply", shape, dtype, "random", (row_numbers(shape[0]),), reference(entrywise.uniform), options
    )


def ones(rows: Axis | int, width: int, dtype: str) -> Expr:
    return uniform((rows, width), dtype, 0) ** 0


def at_entries(X: Expr, F: Expr, G: Expr) -> Expr:
    """F G^T at the cells where X has entries, stored zeros included."""
    if not X.is_data or (F @ G.T).shape != X.shape:
        raise Refusal(f"at_entries needs data, and factors for its rows and columns, not {[X, F, G]}.")
    if X.kind == "view":
        return at_entries(X.T, G, F).T
    return rowwise(products.sample, X, F, G, shape=X.shape, symbol="({1} {2}^T)", whole=(2,))


def transposed(X: Expr) -> Expr:
    """X^T stored by its own rows, so that `rowwise` can walk the columns of X."""
    if not X.is_data or X.kind == "outer":
        raise Refusal(f"Only data has a stored transpose. Use .T for {X}.")
    if X.kind in ("view", "transpose"):
        return X.args[0]
    return Expr("transpose", X.shape[::-1], X.dtype, "{}^T", (X,), matrix=X.matrix)


def sqrt(a: Expr) -> Expr:
    return elementwise("sqrt", "sqrt({})", a)


def maximum(a: Operand, b: Operand) -> Expr:
    return elementwise("maximum", "max({}, {})", a, b)


def rowwise(
    function: Callable[..., Any],
    *args: Expr,
    shape: Shape,
    symbol: str = "",
    whole: tuple[int, ...] = (),
    **options: Any,
) -> Expr:
    """`function(*args, **options)` on a few rows at a time, which returns those rows of the result.

    Small arguments arrive entire, and those at the positions in `whole` as `Tiles`. Options are plain data.
    """
    return _call("apply", function, args, shape, symbol, whole, options)


def summed(
    function: Callable[..., None],
    *args: Expr,
    shape: Shape,
    symbol: str = "",
    whole: tuple[int, ...] = (),
    **options: Any,
) -> Expr:
    """`function(out, *args, **options)` adds the share of a few rows to `out`, a `Tile` if it is tall."""
    return _call("sum", function, args, shape, symbol, whole, options)


def _call(
    kind: Kind,
    function: Callable[..., Any],
    args: tuple[Expr, ...],
    shape: Shape,
    symbol: str,
    whole: tuple[int, ...],
    options: dict[str, Any],
) -> Expr:
    walked = [arg for position, arg in enumerate(args) if not arg.is_small and position not in whole]
    if any(arg.kind in ("view", "outer") or arg.shape[0] != walked[0].shape[0] for arg in walked):
        raise Refusal(f"{function.__name__} needs arguments with the same rows, not {walked}.")
    if len({_is_turned(arg) for arg in walked if arg.is_data}) > 1:
        raise Refusal(f"Cannot combine {walked} entry by entry: X and X^T have entries in different cells.")
    dtype = np.result_type(*(arg.dtype for arg in args if not arg.is_small)).name if walked else "float64"
    args = tuple(arg if arg.is_data or arg.kind == "rows" else arg.astype(dtype) for arg in args)
    symbol = symbol or f"{function.__name__}({', '.join(['{}'] * len(args))})"
    result = dtype if isinstance(shape[0], Axis) else "float64"
    return Expr(kind, shape, result, symbol, args, reference(function), options, whole)


def _is_turned(data: Expr) -> bool:
    """Whether it has the entries of X^T, not those of X."""
    source = next((arg for arg in data.args if arg.is_data), None)
    return source is not None and _is_turned(source) != (data.kind == "transpose")


def _matmul(a: Expr, b: Expr) -> Expr:
    if a.shape[1] != b.shape[0]:
        raise Refusal(f"Cannot multiply {a} by {b}: the columns of one are not the rows of the other.")
    shape = (a.shape[0], b.shape[1])
    for operand in (a, b):
        if operand.kind == "outer":
            raise _dense(operand)
    if isinstance(shape[1], Axis):
        if not isinstance(shape[0], Axis):
            return (b.T @ a.T).T
        outer = Expr("outer", shape, a.dtype, "{} {}^T", (a, b.T))
        if a.is_data:
            raise _dense(outer)
        return outer
    if a.is_data:
        return Expr("product", shape, np.result_type(a.dtype, b.dtype).name, "{} {}", (a, b))
    if a.kind == "view":
        return summed(dense.add_gram, a.T, b, shape=shape, symbol="{}^T {}")
    is_product = b.symbol.endswith(" {}")
    return rowwise(dense.matmul, a, b, shape=shape, symbol="{} ({})" if is_product else "{} {}")


def elementwise(operation: str, symbol: str, *operands: Operand) -> Expr:
    """A NumPy ufunc by name, with NumPy's broadcasting. On data it must keep zeros at zero."""
    args = [lift(operand) for operand in operands]
    sizes = [{arg.shape[side] for arg in args} - {1} or {1} for side in (0, 1)]
    views = [arg.kind == "view" for arg in args if not arg.is_small and arg.kind != "outer"]
    if len(sizes[0]) > 1 or len(sizes[1]) > 1 or len(set(views)) > 1:
        raise Refusal(f"Cannot combine {' with '.join(map(str, args))} entry by entry.")
    if any(views):
        return elementwise(operation, symbol, *(arg.T for arg in args)).T
    shape = (sizes[0].pop(), sizes[1].pop())
    if operation == "divide" and args[0].is_data and args[0].kind != "outer" == args[1].kind:
        X, factors = args[0], args[1].args
        return rowwise(
            products.sample, X, *factors, shape=shape, symbol="({} / ({} {}^T))", whole=(2,), under=True
        )
    if isinstance(shape[1], Axis):
        args = _on_entries(operation, args, Expr("outer", shape, "float64", symbol, tuple(args)))
    return rowwise(entrywise.elementwise, *args, shape=shape, symbol=symbol, operation=operation)


def _on_entries(operation: str, args: list[Expr], result: Expr) -> list[Expr]:
    """Arguments restricted to the entries of the data, provided that the result is zero everywhere else."""
    if any(not arg.is_data and arg.shape != (1, 1) for arg in args):
        raise _dense(result)
    absent = [arg.is_data and arg.kind != "outer" for arg in args]
    elsewhere = [  # a value that is not known yet may have any sign
        np.array(arg.options.get("values", [[0.0] * 3] if gap else [[-1.5, 0, 1.5]]))
        for arg, gap in zip(args, absent, strict=True)
    ]
    with np.errstate(all="ignore"):
        stays_zero = any(absent) and not np.any(entrywise.elementwise(*elsewhere, operation=operation))
    if not stays_zero:
        raise _dense(result)
    X = args[absent.index(True)]
    return [at_entries(X, *arg.args) if arg.kind == "outer" else arg for arg in args]


def _dense(node: Expr) -> Refusal:
    rows, columns = map(int, node.shape)
    return Refusal(
        f"{label(node)} would be a dense {rows:,} x {columns:,} matrix ({format_size(node.nbytes)}). "
        "Multiply the thin ends first: write F @ (G.T @ G), not (F @ G.T) @ G, and X.T @ (X @ W), "
        "not X.T @ X @ W."
    )


def _is(node: Expr, operation: str) -> bool:
    """Whether it is this operation on arguments of its own shape, which one kernel can then absorb."""
    return node.options.get("operation") == operation and all(arg.shape == node.shape for arg in node.args)


def _is_zero(value: Operand) -> bool:
    return isinstance(value, int | float) and value == 0


def label(node: Expr, names: Mapping[str, str] | None = None, depth: int = 4) -> str:
    """The node as a paper would print it. `names` gives nodes, by key, a name of their own."""
    names = names or {}
    inner = (names.get(arg.key) or (label(arg, names, depth - 1) if depth else "...") for arg in node.args)
    return node.options.get("shown") or node.symbol.format(*inner)
