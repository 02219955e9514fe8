"""A layer with any of the steps around it. Its third input is a dict of the steps' operands."""

from dataclasses import asdict, dataclass

import jax.numpy as jnp
import numpy as np

from . import reference_steps
from .cases import Case, assert_close, normal, random_case


@dataclass(frozen=True)
class Block(Case):
    bias: object = "channel"  # Or "sample", or None.
    scale: object = None
    residual: object = None  # "before" or "after" the activation.
    constant: object = None  # Of the activation.
    input_activation: str = "identity"
    # Those of "w", "operands" and "y" that are float32, although the data is 16-bit.
    wide: tuple = ()

    def _dtype(self, what):
        return "float32" if what in self.wide else self.dtype

    def inputs(self, seed=0):
        x, w, _, dy = Case(**asdict(self, dict_factory=_plain)).inputs(seed)
        shapes = {"channel": dy.shape[-1:], "sample": (len(dy), dy.shape[-1]), "full": dy.shape}
        extents = {
            "scale": self.scale,
            "bias": self.bias,
            "residual": self.residual and "full",
            "alpha": self.activation in reference_steps.LEARNED and "channel",
        }
        operands = {}
        for i, (name, extent) in enumerate(extents.items()):
            if extent:
                noise = normal([seed, 4 + i], *shapes[extent])
                value = 1 + np.tanh(noise) / 2 if name in ("scale", "alpha") else noise / 2
                operands[name] = value.astype(jnp.dtype(self._dtype("operands")))
        w, dy = w.astype(jnp.dtype(self._dtype("w"))), dy.astype(jnp.dtype(self._dtype("y")))
        return x, w, operands, self.away_from_kink(x, w, operands, dy)

    def steps(self, operands):
        row = reference_steps.KINDS[self.activation]
        constant = row.constant if self.constant is None else self.constant
        steps = {
            name: (kind, operands[name])
            for name, kind in (("scale", "scale"), ("bias", "add"), ("residual", "add"))
            if name in operands
        }
        steps["alpha"] = (self.activation, operands.get("alpha", constant))
        if self.residual == "after":
            steps["residual"] = steps.pop("residual")
        return steps

    def away_from_kink(self, x, w, operands, dy):
        """Nor through a large input of snake, whose rounding, as in lax, moves the sine's phase."""
        if self.activation != "snake" or self.kind in ("float32", "float64"):
            return super().away_from_kink(x, w, operands, dy)
        z = self.values(x, w, operands)[list(self.steps(operands)).index("alpha")]
        return (dy * (np.abs(z) < 1)).astype(dy.dtype)

    def activated(self, x):
        x = np.asarray(x, np.float64)
        return reference_steps.activate(self.input_activation, x), reference_steps.slope(
            self.input_activation, x
        )

    def keywords(self, operands, arranged):
        keywords = {"activation": self.activation, **operands}
        parameter = keywords.pop("alpha", self.constant)
        if parameter is not None:
            keywords["activation"] = (self.activation, parameter)
        if self.residual:
            keywords["residual"] = arranged(operands["residual"])
        if self.wide:
            keywords |= {"dtype": self.dtype, "preferred_element_type": self._dtype("y")}
        late = self.residual == "after"
        return keywords | {
            "residual_after_activation": late,
            "input_activation": self.input_activation,
        }

    def gradients_of(self, operands, found):
        return {name: found[name] for name in operands}

    def compare(self, found, expected, dy):
        # A float32 result of exact products must not have been through 16 bits.
        exact = self.input_activation == "identity"
        dz_is_dy = self.activation == "identity" and not self.scale and "y" not in self.wide
        kinds = {
            "y": "wide" if exact and "y" in self.wide else self.kind,
            "dw": "wide" if exact and dz_is_dy and "w" in self.wide else self.kind,
        }
        noise = self.noise(dy)
        checks = [
            ("y", found[0], expected[0], self._dtype("y"), 1.0),
            ("dx", found[1], expected[1], self.dtype, 0.5),
            ("dw", found[2], expected[2], self._dtype("w"), noise),
        ]
        assert found[3].keys() == expected[3].keys()
        for name, want in expected[3].items():
            terms = np.sqrt(want.shape[-1] / max(want.size, 1))
            checks.append((name, found[3][name], want, self._dtype("operands"), noise * terms))
        for what, value, want, dtype, scale in checks:
            if want is not None:
                assert value.dtype == dtype, f"{what} is {value.dtype}"
                assert_close(value, want, kinds.get(what, self.kind), what, scale)


def _plain(fields):
    own = {name: value for name, value in fields if name in Case.__dataclass_fields__}
    return own | {"activation": "identity", "bias": False}


def as_block(case, **steps):
    return Block(**asdict(case) | {"bias": "channel" if case.bias else None} | steps)


def random_block(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    case = random_case(rng)
    activation = pick(
        case.activation, case.activation, pick(*reference_steps.LEARNED, "leaky_relu", "identity")
    )
    leaky = ("leaky_relu", "leaky_maximum", "strict_leaky_relu")
    constants = dict.fromkeys(leaky, (None, 0.2, 0.0, -0.5, 3.0)) | {"elu": (None, 0.5)}
    sixteen_bits = case.dtype in ("bfloat16", "float16")
    wide = [what for what in ("w", "operands", "y") if sixteen_bits and rng.integers(3) == 0]
    return as_block(
        case,
        activation=activation,
        constant=pick(*constants.get(activation, [None])),
        bias=pick("channel", "channel", "sample", None),
        scale=pick(None, None, None, "channel", "sample"),
        residual=pick(None, None, "before", "after"),
        input_activation=pick("identity", "identity", pick(*reference_steps.ACTIVATIONS)),
        wide=tuple(wide),
    )
