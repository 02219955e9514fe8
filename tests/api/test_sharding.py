"""Four CPU devices run the GPU's lowering, with an opaque custom call in the engines' place."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_cudnn_conv as jcc

from ..support import meshes
from ..support.blocks import Block
from ..support.cases import Case, as_if_copies_were_large, assert_close, assert_trees_close
from ..support.meshes import mesh_of, place

pytestmark = pytest.mark.usefixtures("cpu_custom_calls")

DENSE = Case((8, 8, 4, 12), (3, 3), 20)
LAYERS = {
    "dense": DENSE,
    "channel_first": DENSE.but(layout=("NC01", "OI01", "NC01"), activation="silu"),
    "linear": DENSE.but(activation="identity", bias=False),
    "depthwise": DENSE.but(groups=12, features=12),
    "rewritten": Case((8, 12, 16, 3), (7, 7), 8, 2, precision="default"),
    "transposed": DENSE.but(transposed=True, strides=2),
}
every_layer = pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
every_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def run(function, args):
    found = meshes.run(function, args)
    return found.results, found.kinds, found.calls


BY_BATCH = (P("data"), P(), P(), P("data"))


@every_layer
@every_kind
def test_a_sharded_batch_is_never_gathered(case, kind):
    inputs, mesh = case.inputs(), mesh_of(kind)
    with jax.set_mesh(mesh):
        results, collectives, calls = run(case.step, place(mesh, inputs, BY_BATCH))
    case.compare(results, case.expected(*inputs), inputs[3])
    assert collectives == {"all-reduce"}
    assert {(p["batch"], slices) for p, slices in calls if p["op"] != "bias_grad"} == {(2, 1)}
    assert results[0].sharding.spec[0] == results[1].sharding.spec[0] == "data"


@pytest.mark.ampere
@pytest.mark.parametrize("groups", [1, 4, 12])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_the_steps_operands_follow_the_batch(groups, late, how):
    case = Block((8, 8, 4, 12), (3, 3), 12, groups=groups, bias="sample", scale="channel")
    if late:
        case = case.but(residual="after", activation="snake", input_activation="silu")
    else:
        case = case.but(residual="before", dtype="bfloat16", wide=("w", "operands"))
    inputs, mesh = case.inputs(), mesh_of(AxisType.Auto if how == "auto" else AxisType.Explicit)
    of_operands = {name: P("data") if x.ndim > 1 else P() for name, x in inputs[2].items()}
    specs = (P("data"), P(), of_operands, P("data"))
    step = case.step
    if how == "shard_map":
        step = jax.shard_map(step, in_specs=specs, out_specs=(P("data"), *specs[:3]))
    with jax.set_mesh(mesh):
        results, collectives, _ = run(step, jax.device_put(inputs, specs))
    case.compare(results, case.expected(*inputs), inputs[3])
    assert collectives == {"all-reduce"}


def test_accelerate_on_an_explicit_mesh():
    inputs, mesh = DENSE.inputs(), mesh_of(AxisType.Explicit)

    def in_lax(x, w, bias):
        specs = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=specs) + bias

    with jax.set_mesh(mesh):
        found, collectives, calls = run(jcc.accelerate(in_lax), place(mesh, inputs[:3], BY_BATCH))
    assert_close(found, DENSE.preactivation(*inputs[:3]))
    assert (found.sharding.spec[0], collectives, len(calls)) == ("data", set(), 4)


@every_kind
def test_without_a_mesh_context_and_eagerly(kind):
    inputs = DENSE.inputs()
    placed = place(mesh_of(kind), inputs, BY_BATCH)
    assert run(DENSE.step, placed)[1] == {"all-reduce"}
    DENSE.compare(DENSE.step(*placed), DENSE.expected(*inputs), inputs[3])


@every_layer
@pytest.mark.parametrize("grad_inside", [False, True])
def test_shard_map_sums_each_gradient_once(case, grad_inside):
    inputs, mesh = case.inputs(), mesh_of(AxisType.Explicit)

    def outside(x, w, bias, dy):
        layer = jax.shard_map(case.layer, in_specs=BY_BATCH[:3], out_specs=P("data"))
        y, pullback = jax.vjp(layer, x, w, bias)
        return y, *pullback(dy)

    inside = jax.shard_map(case.step, in_specs=BY_BATCH, out_specs=(P("data"), P("data"), P(), P()))
    with jax.set_mesh(mesh):
        results, collectives, _ = run(
            inside if grad_inside else outside, place(mesh, inputs, BY_BATCH)
        )
    case.compare(results, case.expected(*inputs), inputs[3])
    assert collectives == {"all-reduce"}


@every_kind
def test_shard_map_over_one_of_two_axes(kind):
    inputs, mesh = DENSE.inputs(), mesh_of(kind, (2, 2), ("outer", "inner"))
    batch, outer = P(("outer", "inner")), P("outer")
    mapped = partial(
        jax.shard_map,
        in_specs=(outer, P(), P(), outer),
        out_specs=(outer, outer, P(), P()),
        axis_names={"outer"},
    )
    with jax.set_mesh(mesh):
        placed = place(mesh, inputs, (batch, P(), P(), batch))
        results, collectives, _ = run(mapped(DENSE.step), placed)
        # JAX 0.10's own shard_map gathers the inner Explicit axis, whatever is inside it.
        _, unavoidable, _ = run(mapped(lambda x, w, bias, dy: (-dy, -x, w, bias)), placed)
    DENSE.compare(results, DENSE.expected(*inputs), inputs[3])
    assert collectives - unavoidable == {"all-reduce"}


@every_kind
def test_a_batch_sharded_over_part_of_the_mesh(kind):
    inputs, mesh = DENSE.inputs(), mesh_of(kind, (2, 2), ("data", "model"))
    with jax.set_mesh(mesh):
        results, collectives, _ = run(DENSE.step, place(mesh, inputs, BY_BATCH))
    DENSE.compare(results, DENSE.expected(*inputs), inputs[3])
    assert collectives == {"all-reduce"}


@every_kind
@pytest.mark.parametrize("case", [DENSE, LAYERS["depthwise"], DENSE.but(window=(1, 1))])
def test_per_example_gradients_of_a_sharded_batch(kind, case):
    x, w, bias, dy = case.inputs()
    inputs, mesh = (x[:, None], w, bias, dy[:, None]), mesh_of(kind)
    with jax.set_mesh(mesh):
        step = jax.vmap(case.step, (0, None, None, 0))
        results, collectives, _ = run(step, place(mesh, inputs, BY_BATCH))
    assert collectives == set()
    for i in range(len(x)):
        own = [np.asarray(result)[i] for result in results]
        case.compare(own, case.expected(x[i : i + 1], w, bias, dy[i : i + 1]), dy[i : i + 1])


@every_kind
def test_gradient_of_vmap_over_sharded_samples(kind):
    inputs, mesh = DENSE.inputs(), mesh_of(kind)

    def step(x, w, bias, dy):
        layer = jax.vmap(lambda x, w, b: DENSE.layer(x[None], w, b)[0], (0, None, None))
        y, pullback = jax.vjp(layer, x, w, bias)
        return y, *pullback(dy)

    with jax.set_mesh(mesh):
        results, collectives, _ = run(step, place(mesh, inputs, BY_BATCH))
    DENSE.compare(results, DENSE.expected(*inputs), inputs[3])
    assert collectives == {"all-reduce"}


@every_kind
def test_second_derivatives_of_a_sharded_batch(kind):
    inputs, mesh = DENSE.inputs()[:3], mesh_of(kind)

    @jax.grad
    def penalty(w, x, bias):
        return jnp.sum(jax.grad(lambda x: DENSE.layer(x, w, bias).sum())(x) ** 2)

    expected = penalty(inputs[1], inputs[0], inputs[2])
    with jax.set_mesh(mesh):
        x, w, bias = place(mesh, inputs, BY_BATCH)
        found, collectives, _ = run(penalty, (w, x, bias))
    assert_close(found, expected)
    assert collectives == {"all-reduce"}


@every_kind
def test_the_separate_gradients(kind):
    x, w, _, dy = DENSE.inputs()

    def gradients(x, w, dy):
        return jcc.conv_dgrad(dy, w, x.shape), jcc.conv_wgrad(x, dy, w.shape), jcc.bias_grad(dy)

    expected, mesh = gradients(x, w, dy), mesh_of(kind)
    with jax.set_mesh(mesh):
        found, collectives, _ = run(gradients, place(mesh, (x, w, dy), (P("data"), P(), P("data"))))
    assert_trees_close(found, expected)
    assert collectives == {"all-reduce"}


@pytest.mark.parametrize("named", [False, True])
def test_out_sharding(named):
    inputs, mesh, spec = DENSE.inputs(), mesh_of(AxisType.Explicit), P(None, None, None, "data")
    wanted = NamedSharding(mesh, spec) if named else spec
    with jax.set_mesh(mesh):
        x, w, _, _ = place(mesh, inputs, BY_BATCH)
        specs = ("NHWC", "HWIO", "NHWC")
        results = [
            jcc.conv(x, w, out_sharding=wanted),
            jcc.conv_general_dilated(
                x, w, (1, 1), "SAME", dimension_numbers=specs, out_sharding=wanted
            ),
        ]
    for y in results:
        assert y.sharding.spec == spec
        assert_close(y, DENSE.preactivation(*inputs[:2], None))


def test_sharded_channels_need_no_out_sharding_although_lax_asks_for_one():
    inputs, mesh = DENSE.inputs(), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        x, w = place(mesh, inputs, (P(None, None, None, "data"), P()))
        y = jcc.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    assert_close(y, DENSE.preactivation(*inputs[:2], None))


@pytest.mark.parametrize(
    ("case", "x", "w", "y"),
    [
        (DENSE, P("a"), P(None, None, None, "b"), P("a", None, None, None)),
        (LAYERS["depthwise"], P(None, "a", None, "b"), P(), P(None, "a", None, None)),
        (LAYERS["transposed"], P(), P(None, None, "b"), P(None, None, None, None)),
    ],
)
def test_by_default_an_explicit_result_follows_the_batch_and_spatial_axes(case, x, w, y):
    mesh = mesh_of(AxisType.Explicit, (2, 2), ("a", "b"))
    with jax.set_mesh(mesh):
        inputs = place(mesh, case.inputs(), (x, w, P()))
        assert jax.eval_shape(case.layer, *inputs).sharding.spec == y


@pytest.mark.parametrize(("spec", "sums"), [(P("data"), set()), (P(None, "data"), {"all-reduce"})])
def test_large_copies_are_sharded_by_copy_or_by_sample(spec, sums):
    copies, mesh = 4 if spec[0] else 3, mesh_of(AxisType.Auto)
    case = DENSE.but(x=(2 if spec[0] else 4, 4, 4, 12))
    sets = [case.inputs(seed) for seed in range(copies)]
    inputs = [np.stack(each) for each in zip(*sets)]
    with jax.set_mesh(mesh), as_if_copies_were_large():
        placed = place(mesh, inputs, (spec, P(spec[0]), P(spec[0]), spec))
        results, collectives, calls = run(jax.vmap(case.step), placed)
    assert collectives == sums
    assert {p["groups"] for p, _ in calls} == {1}
    for i, own in enumerate(sets):
        case.compare([np.asarray(r)[i] for r in results], case.expected(*own), own[3])


@pytest.mark.gpu
@every_kind
def test_a_mesh_of_one_gpu(kind):
    inputs = DENSE.inputs()
    mesh = Mesh(np.array(jax.devices("gpu")[:1]), ("data",), axis_types=(kind,))
    mapped = jax.shard_map(
        DENSE.step, in_specs=BY_BATCH, out_specs=(P("data"), P("data"), P(), P())
    )
    with jax.set_mesh(mesh):
        for step in (DENSE.step, mapped):
            results = jax.jit(step)(*place(mesh, inputs, BY_BATCH))
            DENSE.compare(results, DENSE.expected(*inputs), inputs[3])
