"""The ways of running a network that are compared."""

from typing import Any

from ..torch_networks import TWINS

# With their options for XLA's compiler.
JAX_CONTENDERS: dict[str, dict[str, bool]] = {
    "ours": {},
    "lax": {},
    "lax_fused": {
        "xla_gpu_experimental_enable_conv_fusion": True,
        # Acts on float16 alone, so it does not earn a contender of its own.
        "xla_gpu_use_runtime_fusion": True,
    },
}
# How ours chooses its engines, as `jcc.options`.
CHOICES: dict[str, dict[str, Any]] = {
    "tuned": {},
    "by_rule": {"autotune": False},
    "deterministic": {"deterministic": True},
}
LAX_CONTENDERS = ("lax", "lax_fused")
CONTENDERS = (*JAX_CONTENDERS, "torch")


def can_run(contender: str, network: str) -> bool:
    return contender != "torch" or network in TWINS
