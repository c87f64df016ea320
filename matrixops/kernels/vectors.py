"""A factor's row as an LLVM vector, for use inside numba kernels.

numba makes little of a short loop over the rank. With the width in the type, a row stays in registers, and
LLVM splits it to fit whatever the CPU has. A kernel takes `lanes(width)` as an argument and is compiled, and
cached, once for each width. Vectors support + - * / with each other and with numbers. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from matrixops.arrays import CACHE_LINE

INT32 = ir.IntType(32)

Lanes = Any


def lanes(width: int) -> Lanes:
    """A value whose numba type carries `width`. Below numba's limit for tuples, its len() is that too."""
    return (False,) * width if width < 1000 else np.empty(0, f"S{width}")


def _count(width: Any) -> int:
    return width.dtype.count if isinstance(width, types.Array) else len(width)


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    """A struct of vectors whose widths are powers of two. LLVM keeps any other width as scalars in a loop."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        element, widest = (
            manager.lookup(vector.dtype).get_value_type(),
            CACHE_LINE * 8 // vector.dtype.bitwidth,
        )
        rest = [1 << bit for bit in reversed(range(4)) if vector.width % widest >> bit & 1]
        parts = [ir.VectorType(element, width) for width in [widest] * (vector.width // widest) + rest]
        super().__init__(manager, vector, ir.LiteralStructType(parts))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any, lane: int = 0) -> Any:
    """Of array[row, column + lane], from the first three arguments."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    row, column = (context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2))
    start = builder.gep(array.data, [builder.add(column, column.type(lane))])
    offset = builder.mul(row, builder.extract_value(array.strides, 0))
    return cgutils.pointer_add(builder, start, offset, pointee.as_pointer())


def _kinds(context: Any, vector: Vector) -> list[tuple[Any, int]]:
    """The LLVM type and the first lane of each part."""
    kinds = context.get_value_type(vector).elements
    return list(zip(kinds, accumulate((kind.count for kind in kinds), initial=0), strict=False))


def _parts(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> list[Any]:
    """The parts of a vector, or of a number spread over one."""
    if isinstance(kind, Vector):
        return cgutils.unpack_tuple(builder, value)
    blank = ir.Constant(ir.VectorType(context.get_value_type(vector.dtype), 1), None)
    single = builder.insert_element(blank, context.cast(builder, value, kind, vector.dtype), INT32(0))
    masks = (ir.Constant(ir.VectorType(INT32, part.count), None) for part, _ in _kinds(context, vector))
    return [builder.shuffle_vector(single, blank, mask) for mask in masks]


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any, width: Any) -> Any:
    """array[row, column : column + len(width)]"""
    vector = Vector(array.dtype, _count(width))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [
            builder.load(_address(context, builder, signature, arguments, kind, lane), align=1, typ=kind)
            for kind, lane in _kinds(context, vector)
        ]
        return cgutils.pack_struct(builder, parts)

    return vector(array, row, column, width), emit


@intrinsic
def zero(_: Any, array: Any, width: Any) -> Any:
    """A vector of zeros with the dtype of `array`."""
    vector = Vector(array.dtype, _count(width))
    return vector(array, width), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


def _writer(adds: bool) -> Any:
    @intrinsic
    def write(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            parts = cgutils.unpack_tuple(builder, arguments[3])
            for part, (own, lane) in zip(parts, _kinds(context, vector), strict=True):
                kind = ir.VectorType(context.get_value_type(array.dtype), own.count)
                address = _address(context, builder, signature, arguments, kind, lane)
                value = part if kind == own else builder.fpext(part, kind)
                if adds:
                    value = builder.fadd(builder.load(address, align=1, typ=kind), value)
                builder.store(value, address, align=1)

        fits = array.dtype.bitwidth >= vector.dtype.bitwidth
        return (types.void(array, row, column, vector), emit) if fits else None

    return write


# Both take (array, row, column, vector). The array may be float64 where the vector is float32.
store, add_to = _writer(adds=False), _writer(adds=True)


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any, width: Any) -> Any:
    """Start fetching what load() will ask for."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = _address(context, builder, signature, arguments, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [start.type, INT32, INT32, INT32])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        size = _count(width) * array.dtype.bitwidth // 8
        # A row that is not a whole number of lines can straddle one more.
        for offset in [*range(0, size, CACHE_LINE), *([size - 1] if size % CACHE_LINE else [])]:
            builder.call(fetch, [builder.gep(start, [INT32(offset)]), INT32(0), INT32(3), INT32(1)])

    return types.void(array, row, column, width), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_value_type(vector.dtype)
        sums = []
        for kind, parts in groupby(cgutils.unpack_tuple(builder, arguments[0]), lambda part: part.type):
            name = f"llvm.vector.reduce.fadd.v{kind.count}f{vector.dtype.bitwidth}"
            add = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(element, [element, kind]), name
            )
            sums.append(
                builder.call(add, [element(-0.0), reduce(builder.fadd, parts)], fastmath=("reassoc",))
            )
        return reduce(builder.fadd, sums)

    return vector.dtype(vector), emit


def _lanewise(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            sides = [_parts(context, builder, *pair, vector) for pair in pairs]
            return cgutils.pack_struct(builder, [combine(builder, a, b) for a, b in zip(*sides, strict=True)])

        return vector(left, right), emit

    return apply


def _overload(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))

    def choose(left, right):  # type: ignore[no-untyped-def]  # numba compares it with the lambda's signature
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)

    overload(operation)(choose)


_overload(operator.add, "fadd")
_overload(operator.sub, "fsub")
_overload(operator.mul, "fmul")
_overload(operator.truediv, "fdiv")
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
