"""Checks the public functions' arguments. Each error names the argument, its value and the fix."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._model.dtypes import is_quantised
from .._model.geometry import Shape

IntOrInts = int | Sequence[int]
DimensionNumbers = lax.ConvDimensionNumbers | tuple[str, str, str] | None

_IMPLEMENTATIONS = (None, "cudnn", "xla")


def array(name: str, value: Any) -> Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        if not hasattr(value, "__jax_array__"):
            raise TypeError(f"{name} must be an array, got {type(value).__name__}")
        value = value.__jax_array__()
    if not jnp.issubdtype(value.dtype, jnp.number):
        raise TypeError(f"{name} must hold numbers, got dtype {value.dtype}")
    if not all(isinstance(size, int) for size in value.shape):
        raise ValueError(
            f"{name} has the symbolic shape {value.shape}: shape polymorphism is not supported, "
            "so export with fixed shapes"
        )
    return value


def is_int(value: Any) -> bool:
    if isinstance(value, bool | np.bool_ | jax.core.Tracer):
        return False
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def positive_int(name: str, value: Any) -> int:
    if not is_int(value):
        raise TypeError(f"{name} must be a static int, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, got {value}")
    return int(value)


def per_axis(name: str, value: Any, rank: int) -> Shape:
    values = tuple(value) if is_sequence(value) else (value,) * rank
    if not all(map(is_int, values)):
        raise TypeError(f"{name} must be a static int or one per spatial axis, got {value!r}")
    if len(values) != rank:
        raise ValueError(f"{name} must be an int or {rank}, one per spatial axis, got {value!r}")
    if min(values) < 1:
        raise ValueError(f"{name} must be 1 or more on every axis, got {value!r}")
    return tuple(map(int, values))


def shape(name: str, value: Any) -> Shape:
    if not is_sequence(value) or not all(map(is_int, value)):
        raise TypeError(f"{name} must be a sequence of static ints, got {value!r}")
    if any(size < 0 for size in value):
        raise ValueError(f"{name} must have no negative size, got {value!r}")
    return tuple(map(int, value))


def implementation(value: Any) -> str | None:
    if not (value is None or isinstance(value, str)) or value not in _IMPLEMENTATIONS:
        raise ValueError(f"implementation must be one of {_IMPLEMENTATIONS}, got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def floating_dtype(name: str, value: Any) -> jnp.dtype:
    try:
        if jnp.issubdtype(value, jnp.floating):
            return jnp.dtype(jax.dtypes.canonicalize_dtype(value))
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must be a floating-point dtype such as jnp.float32, got {value!r}")


def result_dtype(preferred: Any, data: jnp.dtype, default: jnp.dtype) -> jnp.dtype:
    if preferred is None:
        return default
    with suppress(TypeError, ValueError):
        if is_quantised(data, preferred) and jnp.issubdtype(default, jnp.integer):
            return jnp.dtype(jnp.int32)
    dtype = floating_dtype("preferred_element_type", preferred)
    if dtype.itemsize < data.itemsize or jnp.issubdtype(data, jnp.complexfloating):
        raise TypeError(
            f"preferred_element_type must be no narrower than the data's {data.name}, "
            f"got {dtype.name}"
        )
    return dtype


def precision(value: Any) -> lax.Precision:
    """The higher of the operands' precisions, with None resolved as lax resolves it."""
    if value is None:
        value = jax.config.jax_default_matmul_precision
    if isinstance(value, str):
        value = lax.DotAlgorithmPreset.__members__.get(value, value)
    if isinstance(value, lax.DotAlgorithmPreset):
        exact = value.name.startswith(("F32", "F64")) or "_X" in value.name
        return lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
    if isinstance(value, lax.DotAlgorithm):
        # No algorithm asks for more than this.
        return lax.Precision.HIGHEST
    pair = value if isinstance(value, tuple | list) and len(value) == 2 else (value,)
    if all(p is None or isinstance(p, str | lax.Precision) for p in pair):
        try:
            return max(map(lax.Precision, pair), key=lambda p: p.value)
        except ValueError:
            pass
    raise ValueError(
        "precision must be None, a lax.DotAlgorithmPreset, a lax.Precision, a name such as "
        f"'default', 'high' or 'highest', or a pair of these, got {value!r}"
    )


def dimension_numbers(
    value: Any, x_name: str, x_shape: Shape, w_name: str, w_shape: Shape
) -> lax.ConvDimensionNumbers:
    ndim = len(x_shape)
    if not 3 <= ndim <= 5:
        raise ValueError(
            f"{x_name} must have a batch axis, 1 to 3 spatial axes and a channel axis, "
            f"got shape {x_shape}"
        )
    if len(w_shape) != ndim:
        raise ValueError(
            f"{w_name} must have {ndim} axes, as {x_name} {x_shape} has, got shape {w_shape}"
        )
    if value is None:
        data = (0, ndim - 1, *range(1, ndim - 1))
        return lax.ConvDimensionNumbers(data, (ndim - 1, ndim - 2, *range(ndim - 2)), data)
    try:
        specs = lax.conv_dimension_numbers(x_shape, w_shape, value)
    except TypeError as error:
        raise ValueError(
            f"dimension_numbers must be like ('NHWC', 'HWIO', 'NHWC'), got {value!r}: {error}"
        ) from None
    if any(sorted(spec) != list(range(ndim)) for spec in specs):
        raise ValueError(f"dimension_numbers must name each of {ndim} axes once, got {value!r}")
    return lax.ConvDimensionNumbers(*(tuple(map(int, spec)) for spec in specs))
