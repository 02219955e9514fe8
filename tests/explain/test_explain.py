import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..accelerate.test_accelerate import BIAS, W, X, conv
from ..accelerate.test_rules import fixed_point
from ..support.cases import assert_trees_close
from ..support.platforms import ON_GPU


def mixed(x, w, bias, *, train):
    y = jcc.conv(x, w, bias, activation="relu", implementation="xla")
    return jcc.conv_bias_sigmoid(conv(y, w), w, bias).sum() if train else y.sum()


def test_rows_say_what_runs_in_lax_and_why():
    first, stock, ours = jcc.explain(mixed, X, W, BIAS, train=True)
    assert (first.operation, first.shapes, first.dtype) == (
        "fprop",
        (X.shape, W.shape, X.shape),
        "float32",
    )
    assert (first.fused, first.reason) == (("bias", "relu"), 'implementation="xla"')
    assert (stock.implementation, stock.reason) == (
        "xla",
        "calls lax directly; wrap it in accelerate",
    )
    assert ours.reason == (None if ON_GPU else "not running on an NVIDIA GPU")


def test_only_the_gradients_that_run_are_listed():
    report = jcc.explain(jax.grad(mixed, 1), X, W, BIAS, train=False)
    assert [row.operation for row in report] == ["fprop", "bias_grad", "wgrad"]


def test_it_is_a_table_in_a_terminal_and_a_notebook():
    report = jcc.explain(mixed, X, W, BIAS, train=False)
    heading, line, *_ = str(report).splitlines()
    assert line[heading.index("fused") :].startswith("bias+relu")
    assert "Left to XLA: implementation=&quot;xla&quot;." in report._repr_html_()
    assert str(jcc.explain(np.negative, 1)) == "no convolutions"


def test_a_ref_is_updated_once():
    def add_to(total, x):
        total[...] += jcc.conv(x, W, precision="highest")

    total, closed_over = (jax.new_ref(jnp.ones(X.shape)) for _ in range(2))
    assert len(jcc.explain(add_to, total, X)) == 1
    assert len(jcc.explain(lambda: add_to(closed_over, X))) == 1
    expected = 1 + jcc.conv(X, W, precision="highest")
    assert_trees_close([total[...], closed_over[...]], [expected] * 2)


def test_shapes_stand_for_arrays():
    def fn(arrays, *, key):
        return mixed(*arrays, train=True) + jax.random.normal(key)

    arrays, key = (X, W, BIAS), jax.random.key(0)
    shapes, key_shape = jax.eval_shape(lambda: (arrays, key))
    found, expected = jcc.explain(fn, shapes, key=key_shape), jcc.explain(fn, arrays, key=key)
    assert len(found) == 3
    assert found == expected


def test_fn_names_the_function_or_one_of_its_keywords():
    assert len(jcc.explain(lambda x, fn: fn(x, W), X, fn=conv)) == 1
    assert len(jcc.explain(fn=conv, x=X, w=W)) == 1


def test_what_cannot_be_run_is_refused():
    for args in ((), (X,)):
        with pytest.raises(TypeError, match="takes a function"):
            jcc.explain(*args)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jcc.explain(conv, x, W))(X)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 7, 6, 8"), X.dtype)
    with pytest.raises(ValueError, match="symbolic"):
        jcc.explain(conv, symbolic, W)


def test_it_looks_inside_custom_root():
    assert {row.reason for row in jcc.explain(fixed_point, X, W, BIAS)} == {
        "calls lax directly; wrap it in accelerate"
    }
