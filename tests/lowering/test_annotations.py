"""Which programs keep JAX's persistent cache, and which ask XLA how they are sharded."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jax_cudnn_conv as jcc

from ..support.meshes import mesh_of
from ..support.platforms import run_python

X, W, ALL = (8, 16, 16, 4), (3, 3, 4, 8), ("a", "b")
ROWS = P(None, ALL)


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


def test_the_persistent_cache(tmp_path):
    code = """
        import jax, numpy as np, jax_cudnn_conv as jcc
        jax.config.update("jax_num_cpu_devices", 4)
        from tests.support import meshes, stand_in
        mesh, events = meshes.mesh_of(jax.sharding.AxisType.Auto), []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

        def hits(spec, activation):
            arrays = np.ones((4, 8, 8), "f"), np.ones((3, 8, 8), "f")
            inputs = meshes.place(mesh, arrays, (spec, jax.P()))
            jax.clear_caches()
            events.clear()
            jax.jit(lambda x, w: jcc.conv(x, w, activation=activation)).lower(*inputs).compile()
            return any(event.endswith("cache_hits") for event in events)

        with stand_in.installed():
            print([hits(jax.P("data"), "relu") for _ in range(2)])
            jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
            print([hits(jax.P(None, "data"), name) for name in ("relu", "tanh", "relu")])
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert run_python(code, **settings)[0].splitlines() == ["[False, True]", "[False, False, True]"]
