"""Times `fit` and `predict` of a stock keras.applications model, with and without `accelerate`."""

import argparse
import os
import time
from statistics import median
from typing import Any

import jax
import numpy as np

import jax_cudnn_conv as jcc

from .timing import jax_timer

os.environ["KERAS_BACKEND"] = "jax"
import keras  # type: ignore[import-untyped]

_CLASSES = 1000
_MODELS = {name.lower(): f for name, f in vars(keras.applications).items() if callable(f)}


class Clock(keras.callbacks.Callback):
    """Reading each step's loss would make the host wait, so only whole epochs are timed."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_epoch_begin(self, *_: Any) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def build(args: argparse.Namespace) -> Any:
    keras.utils.set_random_seed(0)
    application = _MODELS[args.model]
    model = application(weights=None, input_shape=(args.size, args.size, 3), classes=_CLASSES)
    model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), "sparse_categorical_crossentropy")
    return model


def measure(model: Any, args: argparse.Namespace, x: jax.Array, y: jax.Array) -> dict[str, Any]:
    """One batch stays on the device, so that no input pipeline is timed."""

    def batches(item: Any) -> Any:
        while True:
            yield item

    loss = model.train_on_batch(x, y)
    moving = [v for v in model.non_trainable_variables if v.name.startswith("moving")]
    statistics = np.concatenate([np.zeros(0), *(v.numpy() for v in moving)])
    clock, predictions = Clock(), []
    settings = {"steps_per_epoch": args.steps, "epochs": 4, "shuffle": False, "verbose": 0}
    model.fit(batches((x, y)), callbacks=[clock], **settings)
    for _ in range(4):
        start = time.perf_counter()
        model.predict(batches((x,)), steps=args.steps, verbose=0)
        predictions.append(time.perf_counter() - start)
    fit, predict = (median(each[1:]) / args.steps * 1e3 for each in (clock.seconds, predictions))
    times = {"fit": fit, "predict": predict, "inference": inference(model, args.steps, x)}
    return {"loss": float(loss), "statistics": statistics} | times


def inference(model: Any, steps: int, x: jax.Array) -> float:
    """Milliseconds, without the work that `predict` does on the host for each batch."""
    call = jax.jit(lambda *arguments: model.stateless_call(*arguments)[0])
    groups = model.trainable_variables, model.non_trainable_variables
    state = [[variable.value for variable in group] for group in groups]
    timer = jax_timer(call, *state, x)
    return median([timer(steps) for _ in range(4)][1:]) / steps * 1e3


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50", type=_plain, choices=_MODELS)
    parser.add_argument("--policy", default="mixed_bfloat16")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=50, help="in each timed epoch")
    args = parser.parse_args()
    keras.config.set_dtype_policy(args.policy)
    x = jax.random.normal(jax.random.key(0), (args.batch, args.size, args.size, 3))
    y = jax.random.randint(jax.random.key(1), (args.batch,), 0, _CLASSES)
    lax, ours = measure(build(args), args, x, y), measure(jcc.accelerate(build(args)), args, x, y)
    print(f"{args.model}, {args.policy}, batch {args.batch}, on {jax.devices()[0].device_kind}")
    for name in ("fit", "predict", "inference"):
        gain = lax[name] / ours[name]
        print(f"{name}: {ours[name]:.2f} ms a step, lax {lax[name]:.2f}: {gain:.2f}x")
    print(f"first loss: {ours['loss']:.5f}, lax {lax['loss']:.5f}")
    difference = abs(ours["statistics"] - lax["statistics"]).max(initial=0)
    print(f"moving statistics after that step: at most {difference:.1e} apart")


if __name__ == "__main__":
    main()
