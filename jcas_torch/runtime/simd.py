"""SIMD vectors for Numba, which neither vectorises fixed-length loops nor keeps accumulators in registers.

LLVM maps them to the registers of the host CPU. Arithmetic, `>` and bitwise operators apply per lane, and a
scalar operand is broadcast to every lane. Integers are unsigned and wrap. Indices are flat and unchecked,
and `lane_count` must be a compile-time constant.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic(prefer_literal=True)
"""Untyped, as Numba's annotations count the typing context among the caller's arguments."""

ACCUMULATOR_LANE_COUNT = 32 if get_host_cpu_features().get("avx512f") else 16
"""The width of a float32 vector of which four stay in registers, with their operands. Wider ones spill."""


class SimdVector(types.Type):
    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdVector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


def _make_code_generator(emit_code: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `emit_code(builder, *arguments)` to the signature of a Numba code generator."""
    return lambda context, builder, signature, arguments: emit_code(builder, *arguments)


def _get_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, lane_count: int
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = context.get_value_type(SimdVector(array_type.dtype, lane_count))
    return builder.bitcast(builder.gep(data, [index]), vector_type.as_pointer()), vector_type


def _shuffle_lanes(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    """Return the lanes of `vector` at `lane_indices`. An index past the last lane selects zero."""
    shuffle_mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lane_indices)), lane_indices)
    return builder.shuffle_vector(vector, ir.Constant(vector.type, None), shuffle_mask)


def _broadcast_value(builder: Any, value: Any, lane_count: int) -> Any:
    zero_vector = ir.Constant(ir.VectorType(value.type, 1), None)
    return _shuffle_lanes(
        builder, builder.insert_element(zero_vector, value, cgutils.int32_t(0)), [0] * lane_count
    )


def _find_vector_type(*operand_types: Any) -> Any:
    """Return the one vector type in `operand_types` if all other operands are scalars, otherwise None."""
    vector_types = {
        operand_type for operand_type in operand_types if not isinstance(operand_type, types.Number)
    }
    return (
        vector_types.pop()
        if len(vector_types) == 1 and all(isinstance(candidate, SimdVector) for candidate in vector_types)
        else None
    )


def _broadcast_operands(context: Any, builder: Any, operand_types: Any, values: Any) -> Iterator[Any]:
    """Yield `values` as vectors of one type, broadcasting scalars."""
    vector_type = _find_vector_type(*operand_types)
    for operand_type, value in zip(operand_types, values, strict=True):
        if operand_type != vector_type:
            value = _broadcast_value(
                builder, context.cast(builder, value, operand_type, vector_type.dtype), vector_type.lane_count
            )
        yield value


def _copy_elements(builder: Any, target: Any, source: Any, count: Any, dtype: Any) -> None:
    cgutils.raw_memcpy(builder, target, source, count, dtype.bitwidth // 8)


@intrinsic
def load_vector(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Load `lane_count` elements of a contiguous `array`, starting at `index`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vector_type = _get_vector_pointer(
            context, builder, array, arguments[0], arguments[1], lane_count.literal_value
        )
        return builder.load(address, align=1, typ=vector_type)

    return SimdVector(array.dtype, lane_count.literal_value)(array, types.intp, lane_count), emit_code


@intrinsic
def load_padded_vector(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Load like `load_vector`, but fill the lanes past the end of `array` with zeros."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vector_type = _get_vector_pointer(
            context, builder, array, arguments[0], arguments[1], lane_count.literal_value
        )
        remaining_count = builder.sub(
            context.make_array(array)(context, builder, arguments[0]).nitems, arguments[1]
        )
        result, scratch = cgutils.alloca_once(builder, vector_type), cgutils.alloca_once(builder, vector_type)
        with builder.if_else(
            builder.icmp_signed(">=", remaining_count, remaining_count.type(vector_type.count)), True
        ) as (full_branch, partial_branch):
            with full_branch:
                builder.store(builder.load(address, align=1, typ=vector_type), result)
            with partial_branch:
                builder.store(ir.Constant(vector_type, None), scratch)
                _copy_elements(builder, scratch, address, remaining_count, array.dtype)
                builder.store(builder.load(scratch), result)
        return builder.load(result)

    return SimdVector(array.dtype, lane_count.literal_value)(array, types.intp, lane_count), emit_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` at `index`, truncating integers to the dtype of `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, stored_type = _get_vector_pointer(
            context, builder, array, arguments[0], arguments[1], vector.lane_count
        )
        value = arguments[2] if vector.dtype == array.dtype else builder.trunc(arguments[2], stored_type)
        builder.store(value, address, align=1)

    return types.none(array, types.intp, vector), emit_code


@intrinsic
def store_first_lanes(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Store at most the first `count` lanes of `vector`, e.g. at the end of a row."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, stored_type = _get_vector_pointer(
            context, builder, array, arguments[0], arguments[1], vector.lane_count
        )
        (value, max_count), scratch = arguments[2:], cgutils.alloca_once(builder, stored_type)
        with builder.if_else(
            builder.icmp_signed(">=", max_count, max_count.type(vector.lane_count)), True
        ) as (full_branch, partial_branch):
            with full_branch:
                builder.store(value, address, align=1)
            with partial_branch:
                builder.store(value, scratch)
                _copy_elements(builder, address, scratch, max_count, array.dtype)

    return types.none(array, types.intp, SimdVector(array.dtype, vector.lane_count), types.intp), emit_code


@intrinsic
def broadcast_scalar(_: Any, scalar: Any, lane_count: Any) -> Any:
    """Return a vector with `scalar` in each of its `lane_count` lanes."""
    emit_code = _make_code_generator(
        lambda builder, value, _: _broadcast_value(builder, value, lane_count.literal_value)
    )
    return SimdVector(scalar, lane_count.literal_value)(scalar, lane_count), emit_code


@intrinsic
def select_lanes(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(
            arguments[0], *_broadcast_operands(context, builder, signature.args[1:], arguments[1:])
        )

    return _find_vector_type(if_true, if_false)(mask, if_true, if_false), emit_code


@intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """Pack the 64 booleans of `mask` into the bits of a uint64."""
    return types.uint64(mask), _make_code_generator(
        lambda builder, value: builder.bitcast(value, ir.IntType(64))
    )


@intrinsic
def unpack_mask(_: Any, bits: Any) -> Any:
    mask_type = ir.VectorType(ir.IntType(1), 64)
    return SimdVector(types.boolean, 64)(types.uint64), _make_code_generator(
        lambda builder, n: builder.bitcast(n, mask_type)
    )


@intrinsic
def compute_prefix_sum(_: Any, vector: Any) -> Any:
    """Return the inclusive prefix sum over the lanes of an integer `vector`."""

    def emit_code(builder: Any, total: Any) -> Any:
        for step in range((vector.lane_count - 1).bit_length()):
            lane_indices = [vector.lane_count] * 2**step + list(range(vector.lane_count - 2**step))
            total = builder.add(total, _shuffle_lanes(builder, total, lane_indices))
        return total

    return vector(vector), _make_code_generator(emit_code)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of a float `vector` whose lane count is a power of two."""

    def emit_code(builder: Any, total: Any) -> Any:
        while (half := total.type.count // 2) > 0:
            low, high = (
                _shuffle_lanes(builder, total, list(range(start, start + half))) for start in (0, half)
            )
            total = builder.fadd(low, high)
        return builder.extract_element(total, cgutils.int32_t(0))

    return vector.dtype(vector), _make_code_generator(emit_code)


@intrinsic
def broadcast_last_lane(_: Any, vector: Any) -> Any:
    """Return a vector with the last lane of `vector` in every lane."""
    lane_indices = [vector.lane_count - 1] * vector.lane_count
    return vector(vector), _make_code_generator(
        lambda builder, value: _shuffle_lanes(builder, value, lane_indices)
    )


def _define_unary_operation(name: str, dtype: Any, instruction: Callable[..., Any], docstring: str) -> Any:
    def apply_operation(_: Any, vector: Any) -> Any:
        result_type = SimdVector(dtype, vector.lane_count)

        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return instruction(builder, arguments[0], context.get_value_type(result_type))

        return result_type(vector), emit_code

    apply_operation.__name__, apply_operation.__doc__ = name, docstring
    return intrinsic(apply_operation)


def _emit_square_root(builder: Any, vector: Any, vector_type: Any) -> Any:
    function_type, name = ir.FunctionType(vector_type, [vector_type]), f"llvm.sqrt.v{vector_type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [vector])


to_bits = _define_unary_operation(
    "to_bits", types.uint32, ir.IRBuilder.bitcast, "Reinterpret float32 lanes as uint32."
)
from_bits = _define_unary_operation(
    "from_bits", types.float32, ir.IRBuilder.bitcast, "Reinterpret uint32 lanes as float32."
)


compute_square_root = _define_unary_operation(
    "compute_square_root", types.float32, _emit_square_root, "Return the square root of float32 lanes."
)


def _define_operator(
    operators: Sequence[Any],
    integer_instruction: Any,
    float_instruction: Any = None,
    result_dtype: Any = None,
) -> None:
    """Register `operators` between two vectors, and between a vector and a scalar."""

    def infer_result_type(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202, since Numba reads it
        vector_type = _find_vector_type(left, right)
        return vector_type and SimdVector(result_dtype or vector_type.dtype, vector_type.lane_count)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        instruction = (
            float_instruction
            if isinstance(_find_vector_type(*signature.args).dtype, types.Float)
            else integer_instruction
        )
        return instruction(builder, *_broadcast_operands(context, builder, signature.args, arguments))

    for operator_function in operators:
        type_callable(operator_function)(lambda _: infer_result_type)
        for operand_types in (SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector):
            lower_builtin(operator_function, *operand_types)(emit_code)


def _compare_floats(builder: Any, left: Any, right: Any) -> Any:
    return builder.fcmp_ordered(">", left, right)


_define_operator([operator.add, operator.iadd], ir.IRBuilder.add, ir.IRBuilder.fadd)
_define_operator([operator.sub], ir.IRBuilder.sub, ir.IRBuilder.fsub)
_define_operator([operator.mul], None, ir.IRBuilder.fmul)
_define_operator([operator.truediv], None, ir.IRBuilder.fdiv)
_define_operator([operator.and_], ir.IRBuilder.and_)
_define_operator([operator.lshift], ir.IRBuilder.shl)
_define_operator([operator.rshift], ir.IRBuilder.lshr)
_define_operator(
    [operator.gt], lambda builder, a, b: builder.icmp_unsigned(">", a, b), _compare_floats, types.boolean
)
