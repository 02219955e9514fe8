"""Keras 3, whose models keep their own state and run their own steps."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
import pytest
from keras import layers

import jax_cudnn_conv as jcc

from ..support import stand_in
from ..support.cases import assert_trees_close, normal
from ..support.platforms import cuda_calls
from ..support.recipes import check_recipe
from .test_accelerate import exact  # noqa: F401
from .test_channel_norms import norms_of

pytestmark = pytest.mark.usefixtures("exact")
X, Y = np.asarray(normal(0, 8, 6, 6, 3)), np.asarray(normal(1, 8, 2))


def network():
    """With each kind of state: statistics, a seed, and losses of weights and of activations."""
    keras.utils.set_random_seed(0)
    x = image = keras.Input(X.shape[1:])
    x = layers.Conv2D(4, 3, activation="relu", activity_regularizer="l2", name="stem")(x)
    x = layers.Dropout(0.5)(layers.BatchNormalization(momentum=0.5)(x))
    x = layers.Conv2D(2, 3, kernel_regularizer="l2")(x)
    return keras.Model(image, layers.GlobalAveragePooling2D()(x))


def values(model):
    return [np.asarray(variable.value, np.float32) for variable in model.variables]


def types(model):
    state = (model.trainable_variables, model.non_trainable_variables)
    return [[jax.ShapeDtypeStruct(v.shape, v.dtype) for v in part] for part in state]


def training_calls(model, *shape):
    def loss(trainable, others, x):
        return model.stateless_call(trainable, others, x, training=True)[0].astype("float32").sum()

    return cuda_calls(jax.grad(loss), *types(model), jax.ShapeDtypeStruct(shape, "float32"))


@pytest.mark.parametrize("norm", [layers.LayerNormalization, layers.RMSNormalization])
def test_a_norm_over_the_channels_is_one_pass(norm):
    model = keras.Sequential([keras.Input(X.shape[1:]), layers.Conv2D(8, 3), norm()])
    expected = model(X)
    assert (
        len(norms_of(lambda x: model.stateless_call(model.trainable_variables, [], x)[0], X)) == 1
    )
    assert_trees_close(jcc.accelerate(model)(X), expected)


def test_the_recipe(gpu_lowering):
    check_recipe("Keras")


def test_fit_and_predict_give_what_they_gave(cpu_custom_calls):
    def run(model):
        model.compile("sgd", "mse")
        stand_in.calls.clear()
        history = model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0).history
        results = history["loss"], model.predict(X, verbose=0)
        return jax.tree.map(np.float32, (results, values(model))), len(stand_in.calls)

    (found, calls), (expected, none) = run(jcc.accelerate(network())), run(network())
    assert_trees_close(found, expected)
    assert calls and not none
    assert not np.allclose(found[1][4], 0), "the moving mean has moved"


def test_a_model_that_has_run_is_compiled_again(cpu_custom_calls):
    def calls():
        stand_in.calls.clear()
        model.predict(X, verbose=0)
        return len(stand_in.calls)

    model = network()
    assert calls() == 0
    assert jcc.accelerate(model) is model
    assert calls() == 2
    assert training_calls(jcc.accelerate(model, "xla"), *X.shape).keys() == {"convolution"}


@pytest.mark.parametrize(
    "route", [jcc.accelerate, lambda m: jcc.accelerate(lambda x, **kw: m(x, **kw))], ids="mf"
)
def test_a_direct_call_updates_the_state(route):
    model, expected = network(), network()
    for _ in range(2):
        assert_trees_close(route(model)(X, training=True), expected(X, training=True))
    assert_trees_close(values(model), values(expected))


def test_a_direct_call_leaves_the_model_its_losses():
    model, expected = jcc.accelerate(network()), network()
    for _ in range(2):
        model(X), expected(X)
    assert_trees_close(model.losses, expected.losses)


def test_compare_leaves_the_model_as_it_was():
    model = network()
    before = values(model)
    assert jcc.compare(model, X, training=True).differences[0].relative < 1e-5
    assert_trees_close(values(model), before)
    assert "call" not in vars(model)


def test_a_loss_that_would_be_lost_is_refused():
    layer = layers.Conv2D(4, 3, activity_regularizer="l2")
    layer.build(X.shape)
    with keras.StatelessScope(collect_losses=True), pytest.raises(ValueError, match="add_loss"):
        jcc.accelerate(lambda x: layer(x))(X)


def test_a_model_that_is_not_built_yet():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            keras.utils.set_random_seed(0)
            self.inner = keras.Sequential([layers.Conv2D(4, 3), layers.BatchNormalization()])

        def call(self, x, training=False):
            return self.inner(x, training=training)

    model, expected = jcc.accelerate(Subclassed()), Subclassed()
    assert_trees_close(model(X, training=True), expected(X, training=True))
    assert_trees_close(values(model), values(expected))


def test_a_backbone_inside_another_model():
    model = keras.Sequential([keras.Input(X.shape[1:]), jcc.accelerate(network()), layers.Dense(1)])
    assert "convolution" not in training_calls(model, *X.shape)
    assert training_calls(jcc.accelerate(model), *X.shape)["fprop"] == 2


def test_every_layer_of_a_stock_model_is_routed_and_named():
    with keras.StatelessScope(initialize_variables=False):
        model = jcc.accelerate(keras.applications.MobileNet((32, 32, 3), weights=None))
    keras.backend.clear_session(free_memory=False)  # Or the next scope would draw its weights.
    report = jcc.plan(
        "H100", model.stateless_call, *types(model), np.zeros((2, 32, 32, 3), "float32")
    )
    convolutions = (layers.Conv2D, layers.DepthwiseConv2D)
    names = [layer.name for layer in model.layers if isinstance(layer, convolutions)]
    assert [row.layer for row in report] == names
    on_one_position = ["conv_pw_12", "conv_pw_13", "conv_preds"]
    assert [row.layer for row in report if row.reason] == on_one_position
    assert report[0].fused == ("scale", "bias", "relu6")


def test_the_loss_still_sees_the_mask():
    def loss(route):
        keras.utils.set_random_seed(0)
        stack = [layers.Conv1D(2, 1, use_bias=False), layers.Masking(), layers.Dense(1)]
        model = route(keras.Sequential([keras.Input((4, 1)), *stack]))
        model.compile(loss="mse")
        x, y = np.float32([[[1], [2], [0], [0]]]), np.float32([[[0], [0], [99], [99]]])
        return np.float32(model.test_on_batch(x, y))

    expected = loss(lambda model: model)
    assert expected < 99
    assert_trees_close(loss(jcc.accelerate), expected)


def test_it_is_saved_as_a_plain_model(tmp_path):
    model = jcc.accelerate(network())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_trees_close(loaded(X), model(X))
    assert training_calls(loaded, *X.shape).keys() == {"convolution"}


@pytest.mark.parametrize("loss", [lambda: keras.losses.mean_squared_error, keras.losses.Huber])
def test_a_wrapped_loss_is_right_and_says_what_to_wrap(loss):
    model, weights = network(), np.arange(8.0)
    model.compile(loss=loss())
    expected = model.test_on_batch(X, Y, weights)
    model.compile(loss=jcc.accelerate(loss()))
    with pytest.warns(UserWarning, match="In Keras, wrap the model") as caught:
        assert_trees_close(model.test_on_batch(X, Y, weights), expected)
    assert len(caught) == 1


def test_another_backend_is_refused(monkeypatch):
    model = network()
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        jcc.accelerate(model)
