"""What a call may do beside its product, given the engines that its route offers."""

from collections.abc import Collection

from .._model.geometry import MAX_THIN
from .._model.problem import Problem
from .._model.steps import MAX_STEPS, Derivative, Extent, only_adds, operand_name
from .route import ALIGNED, NARROW, hopper_can_take, route, suits_hopper, suits_stencil

_MAX_ONE_PASS_TAPS = 49
_MAX_RECOMPUTED_TAPS = 8
_MAX_GATHERED_WEIGHTS = 8 * 9 * 64 * 64  # What the registers of eight blocks hold.
_GATE_BYTES = 128  # Four threads hold a vector of each half.
BIAS = operand_name(0)  # The one operand that a one-pass backward takes.


def fuses_input_steps(problem: Problem) -> bool:
    """Whether a prologue, or its derivative, goes in the call. cuDNN has neither, and beside it
    they are best left to XLA, which can join them to their neighbours."""
    for_cudnn = problem.options.engine(problem.op).startswith("cudnn")
    # The engines that run the prologue apart need room for its result.
    return route(problem).ours and not for_cudnn and problem.options.workspace_limit is None


def takes_prologue(problem: Problem) -> bool:
    """A call pads with zeros before the steps, so they must keep those."""
    return fuses_input_steps(problem) and all(step.row.keeps_zero for step in problem.prologue)


def _restricts_engines(problem: Problem) -> bool:
    return bool(problem.options.engines) or problem.options.workspace_limit is not None


def _may_stream(problem: Problem) -> bool:
    """Whether streamed.cu is likely to compete for a layer that is stated for cuDNN."""
    g = problem.geometry
    return (
        "streamed" in route(problem).families
        and problem.tensor_cores
        and not _restricts_engines(problem)
        and g.groups == g.copies == 1
        and min(g.channels, g.features) >= NARROW
        and g.channels % ALIGNED == g.features % ALIGNED == 0
        and problem.has_large_result
    )


def may_normalise_on_load(problem: Problem) -> bool:
    """As far as is known before the card is. The layer has no prologue yet."""
    g = problem.geometry
    return (
        problem.op == "fprop"
        and problem.dtype.itemsize == 2
        and not (problem.prologue or problem.wide or problem.lax_reason or g.pads_with_x)
        and len(problem.epilogue) <= MAX_STEPS - 2
        and g.taps > 1
        and all(axis.stride == 1 for axis in g.axes)
        and min(g.channels, g.features) >= NARROW
        and g.groups == 1
        and problem.has_large_result
    )


def normalises_on_load(problem: Problem) -> bool:
    """Whether its call takes a scale and a shift of x, which only streamed.cu can apply."""
    return not problem.lax_reason and _may_stream(problem)


def writes_rows(problem: Problem) -> bool:
    """Whether one of our kernels is likely to run a layer with its depth-to-space. The answer is
    the same for all of its passes."""
    layer, g = problem.making("x"), problem.geometry
    aligned = g.channels % ALIGNED == g.features % ALIGNED == 0
    return (suits_hopper(layer) and aligned and g.channels >= NARROW // 2) or _may_stream(layer)


def reads_by_line(problem: Problem) -> bool:
    """Whether its call takes a row of an operand for each line of pixels, not for each sample."""
    steps, g = problem.prologue + problem.epilogue, problem.geometry
    return (
        any(step.by_line for step in steps)
        and all(step.extent != "sample" for step in steps)
        and g.copies == 1
        and not route(problem).stencil
    )


def fuses_steps_back(problem: Problem) -> bool:
    """Whether a dgrad's call takes derivatives as its steps. A junction's save a pass even in a
    wide layer."""
    joins = any(step.adds or step.at_output for step in problem.epilogue)
    return fuses_input_steps(problem) or (joins and _may_stream(problem))


def fuses_junction(problem: Problem) -> bool:
    """stencil.cu's one-pass backward has no junction, and saves more than a junction would."""
    dgrad = problem.input_gradient()
    usable = not (problem.lax_reason or problem.geometry.empty or route(dgrad).stencil)
    return usable and fuses_steps_back(dgrad)


def sums_as_it_writes(problem: Problem, extent: Extent) -> bool:
    """Whether a kernel may sum the moments of its result."""
    g = problem.geometry
    if route(problem).stencil:
        wide = problem.result_shape[-1] > MAX_THIN
        return extent == "channel" and wide and g.copies == 1 and not _restricts_engines(problem)
    return g.groups == g.copies == 1 and _may_write_on_tensor_cores(problem)


def gates_as_it_writes(problem: Problem) -> bool:
    """Whether a kernel may multiply the halves of its result."""
    g = problem.geometry
    paired = problem.result_shape[-1] * problem.dtype.itemsize % _GATE_BYTES == 0
    return paired and g.groups == g.copies == 1 and _may_write_on_tensor_cores(problem)


def _may_write_on_tensor_cores(problem: Problem) -> bool:
    g = problem.geometry
    resident = route(problem).hopper and fuses_input_steps(problem) and not problem.options.engines
    aligned = g.channels % ALIGNED == g.features % ALIGNED == 0
    return (resident and aligned) or _may_stream(problem)


def writes_wide_result(problem: Problem) -> bool:
    """Whether a good engine gives float32 from 16-bit operands. cuDNN has none for the rest."""
    g = problem.geometry
    strided_dgrad = problem.op == "dgrad" and any(axis.stride > 1 for axis in g.axes)
    in_cudnn = g.groups == g.copies == 1 and g.rank < 3 and not strided_dgrad
    steered = problem.options.workspace_limit is not None or problem.implementation
    return route(problem).ours or (in_cudnn and not steered)


def one_pass_takes(problem: Problem, wanted: Collection[str]) -> bool:
    """Whether the steps are such that one kernel can give dw, dx if wanted, and a bias gradient."""
    derivative = Derivative(problem.epilogue, wanted)
    used = {operand_name(i) for i in derivative.of_operands if not derivative.is_dy(i)}
    used.update(derivative.operands_read(problem.saved_at))
    has_bias = [(step.kind, step.extent) for step in problem.epilogue[:1]] == [("add", "channel")]
    before = [step.row.keeps_zero for step in problem.prologue]
    plain = not problem.wide and (not before or (before == [True] and problem.op == "fprop"))
    sides = "w" in wanted and ("a" in wanted or (problem.op == "fprop" and not before))
    return plain and sides and used <= ({BIAS} if has_bias else set())


def has_one_pass_backward(problem: Problem, sums: bool) -> bool:
    """Whether a kernel may do more of the backward pass at once than one of its three parts."""
    g, wgrad = problem.geometry, problem.making("w")
    if (
        any(problem.options.engine(op) for op in ("dgrad", "wgrad"))
        or problem.lax_reason
        or g.empty
        or (wgrad.wide and not writes_wide_result(wgrad))
    ):
        return False
    if problem.prologue:
        return suits_hopper(wgrad) and fuses_input_steps(wgrad)
    if suits_stencil(problem):
        return problem.op == "fprop" and g.rank <= 2 and g.taps <= _MAX_ONE_PASS_TAPS
    forms_dz = problem.op == "fprop" and (sums or not only_adds(problem.epilogue))
    modest = g.copies == 1 and g.size("w") <= _MAX_GATHERED_WEIGHTS * g.groups
    return suits_hopper(wgrad) or (forms_dz and modest and hopper_can_take(wgrad))


def recomputes_saved(problem: Problem, wanted: Collection[str]) -> bool:
    """A short 1D depthwise window costs less to apply again than its result does to store."""
    g = problem.geometry
    return (
        problem.keeps
        and "a" in wanted
        and suits_stencil(problem)
        and one_pass_takes(problem.but(saved_at=0), wanted)
        and has_one_pass_backward(problem, sums=False)
        and g.rank == 1
        and not g.pads_with_x
        and g.channels == g.features == g.groups
        and g.axes[0].stride == 1
        and g.taps <= _MAX_RECOMPUTED_TAPS
    )
