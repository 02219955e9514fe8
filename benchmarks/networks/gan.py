"""DCGAN (Radford et al. 2016) at 64x64, with the WGAN-GP loss (Gulrajani et al. 2017)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
from jax import Array, lax

from .workload import Workload


def _generator(latent: int, widths: Sequence[int], key: Array) -> eqx.nn.Sequential:
    keys = iter(jax.random.split(key, len(widths) + 1))
    layers: list[Any] = []
    for i, (channels, features) in enumerate(zip((latent, *widths), widths)):
        stride, padding = (1, 0) if i == 0 else (2, 1)
        layers += [
            eqx.nn.ConvTranspose2d(
                channels, features, 4, stride, padding=padding, use_bias=False, key=next(keys)
            ),
            eqx.nn.BatchNorm(features, axis_name="batch", mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
        ]
    to_image = eqx.nn.ConvTranspose2d(widths[-1], 3, 4, 2, padding=1, key=next(keys))
    return eqx.nn.Sequential([*layers, to_image, eqx.nn.Lambda(jnp.tanh)])


def _critic(widths: Sequence[int], key: Array) -> eqx.nn.Sequential:
    keys = iter(jax.random.split(key, len(widths) + 1))
    layers: list[Any] = []
    for i, (channels, features) in enumerate(zip((3, *widths), widths)):
        layers.append(eqx.nn.Conv2d(channels, features, 4, 2, padding=1, key=next(keys)))
        if i > 0:
            layers.append(eqx.nn.GroupNorm(1, features))  # Layer normalisation, as WGAN-GP advises.
        layers.append(eqx.nn.Lambda(partial(jax.nn.leaky_relu, negative_slope=0.2)))
    to_score = eqx.nn.Conv2d(widths[-1], 1, 4, key=next(keys))
    return eqx.nn.Sequential([*layers, to_score, eqx.nn.Lambda(jnp.squeeze)])


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, latent, widths = (4, 8, (8, 16)) if tiny else (64, 100, (128, 256, 512, 1024))
    size = 4 * 2 ** len(widths)

    def players(key: Array) -> Any:
        generator_key, critic_key = jax.random.split(key)
        return _generator(latent, widths[::-1], generator_key), _critic(widths, critic_key)

    build = eqx.nn.make_with_state(players)
    shapes, _ = eqx.filter_eval_shape(build, jax.random.key(0))
    static = eqx.filter(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct), inverse=True)

    def init(key: Array) -> tuple[Any, Any]:
        models, state = build(key)
        return eqx.filter(models, eqx.is_array), state

    def data(key: Array) -> tuple[Array, ...]:
        real_key, noise_key, mix_key = jax.random.split(key, 3)
        real = jax.random.uniform(real_key, (batch, 3, size, size), dtype, -1, 1)
        noise = jax.random.normal(noise_key, (batch, latent, 1, 1), dtype)
        return real, noise, jax.random.uniform(mix_key, (batch, 1, 1, 1), dtype)

    def loss(params: Any, state: Any, batch: tuple[Array, ...]) -> tuple[Array, Any]:
        """Both players' losses, summed; the stopped gradients give each player only its own."""
        real, noise, mix = batch
        generator, critic = eqx.combine(params, static)
        _, frozen_critic = eqx.combine(lax.stop_gradient(params), static)
        generate = jax.vmap(generator, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        fake, state = generate(noise, state)
        generator_loss = -jax.vmap(frozen_critic)(fake).mean()

        fake = lax.stop_gradient(fake)
        slopes = jax.vmap(jax.grad(critic))(mix * real + (1 - mix) * fake)
        penalty = jnp.mean((jnp.sqrt(jnp.sum(slopes**2, axis=(1, 2, 3)) + 1e-12) - 1) ** 2)
        critic_loss = jax.vmap(critic)(fake).mean() - jax.vmap(critic)(real).mean() + 10 * penalty
        return generator_loss + critic_loss, state

    return Workload(init, data, loss, optax.adam(1e-4, b1=0.0, b2=0.9))
