"""Which dtypes the engines take, and the one in which each is summed."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

GPU_DTYPES = ("bfloat16", "float16", "float32", "float64")
VECTOR_BYTES = 16  # What a kernel loads at once.


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which sums and steps of this one are computed."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if narrow else dtype)


def widen(array: Array) -> Array:
    return array.astype(sum_dtype(array.dtype))


def is_quantised(data: DTypeLike, result: DTypeLike) -> bool:
    """Whether 8-bit integers are summed in int32."""
    return jnp.dtype(data) in (jnp.int8, jnp.uint8) and jnp.dtype(result) == jnp.int32
