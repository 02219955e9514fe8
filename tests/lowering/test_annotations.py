"""Which programs keep JAX's persistent cache, and which ask XLA how they are sharded."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, NamedSharding

import jax_cudnn_conv as jcc

from ..support.cases import normal
from ..support.meshes import mesh_of, place

X, W, ALL = (8, 16, 16, 4), (3, 3, 4, 8), ("a", "b")
ROWS = P(None, ALL)
NO_ADDRESS = "jax_remove_custom_partitioning_ptr_from_cache_key"


def resharded_in_a_loop(x, w):
    def body(_, x):
        return jcc.conv(lax.with_sharding_constraint(x, ROWS), w)[..., :4]

    return lax.fori_loop(0, 2, body, x)


def features_first(x, w):
    return jcc.conv(x, w, dimension_numbers=("NHWC", "OIHW", "NHWC"))


def each_sample(x, w):
    return jax.vmap(lambda x: jcc.conv(x[None], w)[0])(x)


def each_microbatch(x, w):
    return lax.map(lambda x: jcc.conv(x, w), x)


def constrained(x, w):
    return jcc.conv(lax.with_sharding_constraint(x, P(ALL)), w)


def lowered(kind, function, x, x_spec, w, w_spec):
    mesh = mesh_of(kind, (2, 2), ALL)
    types = [
        jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))
        for shape, spec in ((x, x_spec), (w, w_spec))
    ]
    with jax.set_mesh(mesh):
        return jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",)).as_text()


BY_BATCH = {
    "plain": (AxisType.Auto, jcc.conv, X, P(ALL), W, P()),
    "explicit": (AxisType.Explicit, jcc.conv, X, P(ALL), W, P()),
    "sharded_weights": (AxisType.Auto, jcc.conv, X, P(ALL), W, P(None, None, None, ALL)),
    "vmap": (AxisType.Explicit, each_sample, X, P(ALL), W, P()),
    "scan": (AxisType.Auto, each_microbatch, (3, *X), P(None, ALL), W, P()),
    "constraint": (AxisType.Auto, constrained, X, P(), W, P()),
    "reshard": (
        AxisType.Explicit,
        lambda x, w: jcc.conv(jax.reshard(x, P(ALL)), w),
        X,
        P(),
        W,
        P(),
    ),
}
OTHERS = {
    "rows": (AxisType.Auto, jcc.conv, X, ROWS, W, P()),
    "part_of_the_mesh": (AxisType.Auto, jcc.conv, X, P("a"), W, P()),
    "one_image": (AxisType.Auto, lambda x, w: jcc.conv(x[None], w), X[1:], P(ALL), W, P()),
    "constraint": (AxisType.Auto, resharded_in_a_loop, X, P(ALL), W, P()),
    "reshard": (
        AxisType.Explicit,
        lambda x, w: jcc.conv(jax.reshard(x, ROWS), w),
        X,
        P(ALL),
        W,
        P(),
    ),
    "weights_like_a_batch": (AxisType.Auto, features_first, X, P(), (8, 4, 3, 3), P(ALL)),
}


@pytest.mark.parametrize("program", BY_BATCH.values(), ids=BY_BATCH)
def test_a_sharded_batch_needs_no_callback(program):
    text = lowered(*program)
    assert "jax_cudnn_conv_fprop" in text
    assert "CustomSPMDPartitioning" not in text


@pytest.mark.parametrize("program", OTHERS.values(), ids=OTHERS)
def test_other_shardings_are_left_to_the_partitioner(program):
    assert "CustomSPMDPartitioning" in lowered(*program)


@pytest.fixture
def hits(tmp_path, cpu_custom_calls):
    """Whether compiling a layer finds it in a new persistent cache."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        NO_ADDRESS: False,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    def is_found(spec, activation):
        inputs = place(
            mesh_of(AxisType.Auto), (normal(0, 4, 8, 8), normal(1, 3, 8, 8)), (spec, P())
        )
        stored = set(tmp_path.iterdir())
        jax.jit(lambda x, w: jcc.conv(x, w, activation=activation)).lower(*inputs).compile()
        return set(tmp_path.iterdir()) == stored

    apply(settings)
    yield is_found
    apply(before)


def test_a_sharded_batch_is_found_in_the_persistent_cache(hits):
    assert [hits(P("data"), "relu") for _ in range(2)] == [False, True]


def test_problems_have_their_own_keys_without_the_address_of_the_callback(hits):
    jax.config.update(NO_ADDRESS, True)
    found = [hits(P(None, "data"), activation) for activation in ("relu", "tanh", "relu")]
    assert found == [False, False, True]
