import jax
import numpy as np

import jax_cudnn_conv as jcc

from ..accelerate.test_accelerate import BIAS, W, X, conv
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
    heading, line = str(report).splitlines()
    assert line[heading.index("fused") :].startswith("bias+relu")
    assert "<td>implementation=&quot;xla&quot;</td>" in report._repr_html_()
    assert str(jcc.explain(np.negative, 1)) == "no convolutions"
