"""Logarithms and powers of float32 vectors, accurate to the last digit or two. Numba's are not vectorised.

`SimdVector` also gets `**`, `abs`, `hypot`, `log` and `where` with tensor semantics. A formula that uses
only these and arithmetic can then serve both a CPU kernel and torch on other devices.
"""

import math
import operator
from functools import partial
from typing import Any

import numpy as np
from numba import extending

from jcas_torch.runtime.jit import INLINE_JIT_OPTIONS, inline_function
from jcas_torch.runtime.simd import SimdVector, compute_square_root, from_bits, select_lanes, to_bits

VectorOrTensor = Any
"""The operand type of such a formula: a `SimdVector` or a tensor."""

LN2 = math.log(2)

MANTISSA_BITS, EXPONENT_BIAS = 23, 127
"""The width of the float32 mantissa, and the bias of the exponent that is stored above it."""

ROUNDING_OFFSET = 1.5 * 2**MANTISSA_BITS
"""Adding this rounds a float32 to an integer, which the lowest mantissa bits then hold."""

ROUNDING_OFFSET_BITS, SQRT_HALF_BITS = (
    int(np.float32(x).view(np.uint32)) for x in (ROUNDING_OFFSET, math.sqrt(0.5))
)


@inline_function
def select_maximum(left: Any, right: Any) -> Any:
    return select_lanes(left > right, left, right)


@inline_function
def compute_log2(x: Any) -> Any:
    """Return the base-2 logarithm of `x` > 0."""
    # x is 2ⁿ·m, with m between √½ and √2, and ln m is 2·artanh s for a small s.
    biased_exponent = (to_bits(x) - SQRT_HALF_BITS + (EXPONENT_BIAS << MANTISSA_BITS)) >> MANTISSA_BITS
    n = from_bits(biased_exponent + ROUNDING_OFFSET_BITS) - (ROUNDING_OFFSET + EXPONENT_BIAS)
    m = from_bits(to_bits(x) - ((biased_exponent - EXPONENT_BIAS) << MANTISSA_BITS))
    s = (m - 1) / (m + 1)
    t = s * s
    return n + 2 / LN2 * s * (1 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9)))))


@inline_function
def compute_exp2(x: Any) -> Any:
    """Return 2 to the power `x` < 127. The result is clamped to at least 2⁻¹²⁵, since subnormals are slow."""
    x = select_maximum(x, -125)
    rounded = x + ROUNDING_OFFSET
    r = (x - (rounded - ROUNDING_OFFSET)) * LN2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return from_bits(to_bits(series) + (to_bits(rounded) << MANTISSA_BITS))


# Numba compares the signatures of an overload and of its implementation, so these have no annotations.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
overload: Any = partial(extending.overload, jit_options=INLINE_JIT_OPTIONS)
overload_method: Any = partial(extending.overload_method, SimdVector, jit_options=INLINE_JIT_OPTIONS)  # type: ignore[call-arg]


@overload(operator.pow)
def _overload_power(x, exponent):
    return (
        (lambda x, exponent: compute_exp2(exponent * compute_log2(x))) if isinstance(x, SimdVector) else None
    )


@overload_method("log")
def _overload_log(x):
    return lambda x: LN2 * compute_log2(x)


@overload_method("abs")
def _overload_abs(x):
    return lambda x: select_maximum(x, 0 - x)


@overload_method("hypot")
def _overload_hypot(x, y):
    return lambda x, y: compute_square_root(x * x + y * y)


@overload_method("where")
def _overload_where(x, condition, other):
    return lambda x, condition, other: select_lanes(condition, x, other)
