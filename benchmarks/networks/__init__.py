"""Networks in stock Flax and Equinox, none of which knows of jax_cudnn_conv.

Parameters are float32. Layer shapes are the published ones; depth is trimmed, keeping every
distinct shape. Each module's `workload(tiny, dtype)` has sizes for a GPU and, if `tiny`, for a CPU.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .workload import Workload

# With the dtype of their arithmetic.
YARDSTICK = {
    "unet": "bfloat16",
    "convnext": "bfloat16",
    "efficientnet": "bfloat16",
    "resnet": "bfloat16",
    "gan": "float32",
    "diffusion": "bfloat16",
    "decoder": "bfloat16",
    "impala": "float32",
    "seeds": "float32",
    "codec": "float32",
}
# Kinds of layer that the yardstick lacks. lax is unusually slow on them, so they count apart.
EXTRAS = {"mamba": "bfloat16", "dp_sgd": "bfloat16", "wavenet": "bfloat16"}
NETWORKS = YARDSTICK | EXTRAS


def build(name: str, tiny: bool) -> "Workload":
    # Imported singly, since Flax's nnx does not import with every JAX.
    return importlib.import_module(f".{name}", __name__).workload(tiny, NETWORKS[name])
