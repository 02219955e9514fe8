"""Cards that are not here: what cuDNN's heuristics offer on each, and the calls that each gets."""

import json
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from jax_cudnn_conv import _runtime
from jax_cudnn_conv._lowering.custom_call import custom_call_p
from jax_cudnn_conv._model.architectures import ARCHITECTURES, architecture_of
from jax_cudnn_conv._model.geometry import Axis, Geometry
from jax_cudnn_conv._model.options import current_options
from jax_cudnn_conv._model.problem import Problem
from jax_cudnn_conv._primitives.common import gpu_form
from jax_cudnn_conv._primitives.convolution import conv_p

from .driver import run_on_stand_ins

_FIELDS = (
    "deviceName",
    "multiProcessorCount",
    "maxThreadsPerSM",
    "maxCtasPerSM",
    "l2CacheSize",
    "smClockRateKHz",
    "memClockRateKHz",
    "memoryBusWidth",
    "totalGlobalMem",
)
CARDS = {
    capability: dict(zip(_FIELDS, values, strict=True))
    for capability, values in {
        70: ("V100", 80, 2048, 32, 6 << 20, 1530000, 877000, 4096, 16 << 30),
        75: ("T4", 40, 1024, 16, 4 << 20, 1590000, 5001000, 256, 15 << 30),
        80: ("A100", 108, 2048, 32, 40 << 20, 1410000, 1215000, 5120, 40 << 30),
        86: ("RTX 3090", 82, 1536, 16, 6 << 20, 1695000, 9751000, 384, 24 << 30),
        89: ("RTX 4090", 128, 1536, 24, 72 << 20, 2520000, 10501000, 384, 24 << 30),
        90: ("H100", 132, 2048, 32, 50 << 20, 1980000, 2619000, 5120, 80 << 30),
        100: ("B200", 148, 2048, 32, 126 << 20, 1965000, 3996000, 7680, 180 << 30),
        120: ("RTX 5090", 170, 1536, 24, 96 << 20, 2407000, 14001000, 512, 32 << 30),
    }.items()
}


def _properties(capability):
    """As cuDNN serialises a device."""
    return CARDS[capability] | {
        "deviceVer": 10 * capability,
        "driverVer": 13000,
        "maxSharedMemoryPerBlock": 48 << 10,
        "maxSharedMemoryPerBlockOptin": ARCHITECTURES[capability].shared_bytes,
        "reservedSharedMemoryPerBlock": 1024 * (capability >= 80),
        "maxRegistersPerSM": 2**16,
        "regsPerBlock": 2**16,
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "supportCoopLaunch": 1,
        "isTccDriver": 0,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
    }


_ASK = """
    card = asked["capability"], asked["properties"]
    answer([native.cudnn_engines(json.dumps(call), *card) for call in asked["calls"]])
"""


def cudnn_engines(capability, calls):
    """For each call, what the tuner would be offered, and why it would not be offered the rest.

    cuDNN keeps some of what it learns about the first card, so each has a process of its own.
    """
    properties = json.dumps(_properties(capability))
    return run_on_stand_ins(_ASK, capability=capability, properties=properties, calls=calls)


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def bare_problem(geometry, dtype, result="y", precision="default", implementation=None):
    settings = jnp.dtype(dtype), lax.Precision(precision), implementation, current_options()
    return Problem("fprop", geometry, *settings).making(result)


def calls_on(capability, problem):
    """The custom calls that a bare problem becomes on that architecture."""
    form = gpu_form(conv_p, {"problem": problem}, 1, ARCHITECTURES[capability])
    shape = problem.geometry.shape
    types = [jax.ShapeDtypeStruct(shape(r), problem.dtype_of(r)) for r in problem.operands]
    found = equations(jax.make_jaxpr(form)(*types).jaxpr)
    return [json.loads(eqn.params["problem"]) for eqn in found if eqn.primitive is custom_call_p]


@contextmanager
def as_if_on(capability):
    """Programs are lowered for that architecture."""
    with mock.patch.object(_runtime, "IMITATED", architecture_of(capability)):
        jax.clear_caches()
        yield
    jax.clear_caches()


def square(channels, window=3, groups=1, multiplier=1):
    axis = Axis(56, 56, window, pad_low=window // 2)
    return Geometry(64, channels, channels * multiplier, (axis, axis), groups)
