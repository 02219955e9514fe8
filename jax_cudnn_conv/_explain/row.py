"""One line of what `explain` finds."""

from dataclasses import dataclass, field

from .._model.geometry import Shape


@dataclass(frozen=True)
class Row:
    """One pass of a layer. Rows are equal if they run alike, wherever they were written.

    Attributes:
        operation: "fprop", "dgrad", "wgrad", "bias_grad" (with the activation's derivative),
            "backward" (the last three in one kernel), "statistics" (a norm's or a gate's sums),
            or "norm" and "norm_backward" (a layer or RMS norm).
        shapes: of x, w and y, channel-last, as the engine sees them after any rewrite. Of dy alone
            for "bias_grad", of x alone for "statistics" and norms, and as written for a lax
            convolution.
        implementation: "cudnn", "kernel" (this package's) or "xla".
        engine: the name that `options(engines=...)` takes. In a plan, the family that is preferred.
        fused: what the call does beside the convolution.
        workspace: the scratch memory that the engine uses, in bytes. In a plan, the most it may.
        time: the tuner's measurement of one run in microseconds, or None if it was not timed.
        reason: why it runs in lax, or None.
        layer: its name in the model, or else its source line.
        source: the file and line that called it.
        stopped: what ended the fusion, if something that might have been fused is next to it.
        advice: what to change, if anything would help.
        floor: the microseconds of one run at the card's peak rates, if those are known.
        runs: how often each device runs it in a call of the function. 0 if the row before it
            holds its time, as a `split` engine does that of its convolution.
    """

    operation: str
    shapes: tuple[Shape, ...]
    dtype: str
    implementation: str
    engine: str
    fused: tuple[str, ...] = ()
    workspace: int = 0
    time: float | None = None
    reason: str | None = None
    layer: str | None = field(default=None, compare=False)
    source: str | None = field(default=None, compare=False)
    stopped: str | None = field(default=None, compare=False)
    advice: str | None = field(default=None, compare=False)
    floor: float | None = field(default=None, compare=False)
    runs: int = field(default=1, compare=False)
