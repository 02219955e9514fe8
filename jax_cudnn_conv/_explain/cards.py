"""GPUs by name, with the peak rates that a floor is made of."""

import re
from typing import NamedTuple

from .._model.architectures import ARCHITECTURES


class Rates(NamedTuple):
    """The maker's peaks without sparsity, in TFLOP/s with float32 sums, and in TB/s."""

    sixteen_bit: float
    tf32: float
    float32: float
    float64: float
    memory: float


class Card(NamedTuple):
    name: str
    capability: int
    rates: Rates | None = None


# A name that leaves out the form or the memory means the first row that has the rest.
CARDS = (
    Card("T4 16GB", 75, Rates(65, 8.1, 8.1, 0.25, 0.32)),
    Card("A100 SXM 80GB", 80, Rates(312, 156, 19.5, 19.5, 2.039)),
    Card("A100 SXM 40GB", 80, Rates(312, 156, 19.5, 19.5, 1.555)),
    Card("A100 PCIe 80GB", 80, Rates(312, 156, 19.5, 19.5, 1.935)),
    Card("A100 PCIe 40GB", 80, Rates(312, 156, 19.5, 19.5, 1.555)),
    Card("A10 24GB", 86, Rates(125, 62.5, 31.2, 0.5, 0.6)),
    Card("A10G 24GB", 86, Rates(70, 35, 35, 0.5, 0.6)),
    Card("A40 48GB", 86, Rates(149.7, 74.8, 37.4, 0.6, 0.696)),
    Card("RTX 3090 24GB", 86, Rates(71, 35.6, 35.6, 0.6, 0.936)),
    Card("L4 24GB", 89, Rates(121, 60, 30.3, 0.5, 0.3)),
    Card("L40S 48GB", 89, Rates(362, 183, 91.6, 1.4, 0.864)),
    Card("RTX 4090 24GB", 89, Rates(165.2, 82.6, 82.6, 1.3, 1.008)),
    Card("H100 SXM 80GB", 90, Rates(989, 495, 67, 67, 3.35)),
    Card("H100 PCIe 80GB", 90, Rates(756, 378, 51, 51, 2.0)),
    Card("H200 SXM 141GB", 90, Rates(989, 495, 67, 67, 4.8)),
    Card("B200 SXM", 100, Rates(2250, 1125, 75, 37, 8.0)),
    Card("RTX 5090 32GB", 120, Rates(209.5, 104.8, 104.8, 1.6, 1.792)),
)

# What tells no two rows apart, such as the 4 of SXM4.
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|gpu|hbm\de?|(?<=sxm)[2-6](?!0gb)")
_CAPABILITY = re.compile(r"(?:sm|compute)?[\s_-]*(\d{1,2})\.?(\d)[af]?")


def _by_name(name: str) -> Card | None:
    given = _NOISE.sub("", re.sub(r"[\W_]+", "", name.lower()))
    for card in CARDS:
        model, *details = _NOISE.sub("", card.name.lower()).split()
        if re.fullmatch(f"{model}(?:{'|'.join(details)})*", given):
            return card
    return None


def card_named(name: str) -> Card:
    """In any letter case and with any separators, as nvidia-smi prints it, or as in sm_90."""
    if not isinstance(name, str):
        raise TypeError(f'the card is a name such as "H100" or "sm_90", got {name!r}')
    if card := _by_name(name):
        return card
    if found := _CAPABILITY.fullmatch(name.strip().lower()):
        capability = int("".join(found.groups()))
        if capability >= min(ARCHITECTURES):
            return Card(f"sm_{capability}", capability)
    raise ValueError(
        f"{name!r} is not a known card. Name one of {', '.join(card.name for card in CARDS)}, "
        f"or give a compute capability from sm_{min(ARCHITECTURES)} on."
    )


def card_of(device_kind: str, capability: str) -> Card:
    known = _by_name(device_kind)
    return Card(device_kind, int(capability.replace(".", "")), known and known.rates)
