"""Finds what every norm, gate and FiLM layer is made of: sums over a large value, and steps on it.

The arithmetic between the two is on small arrays, and stays as the user wrote it.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

import jax.numpy as jnp
from jax.extend.core import Var

from .._model.dtypes import GPU_DTYPES, sum_dtype
from .._model.steps import Step, Steps
from . import views
from .activations import activation_after
from .branches import Branch, Branches
from .concatenations import Piece, pieces_of
from .dataflow import Dataflow
from .equations import Changes, defer, dtype_of, shape_of
from .expansions import fold_norm
from .frames import Frames
from .layer import FoundStep, Making, operands_of
from .links import Links
from .norm_passes import Given, Job, Sums, Written, add_residual, run_pass, widened
from .sources import Source, is_widening
from .totals import SUMS

# With fewer positions in a sample, its sums take more memory than its values.
_MIN_POSITIONS = 16


def replace_norms(flow: Dataflow, frames: Frames, links: Links) -> Changes:
    changes: Changes = {}
    if not any(eqn.primitive.name in SUMS for eqn in flow.eqns):
        return changes
    for root, frame in frames.items():
        readers = flow.readers[root] - flow.claimed
        usable = dtype_of(root).name in GPU_DTYPES and not flow.is_tangent(root)
        if not (readers and usable and prod(frame.shape[1:-1]) >= _MIN_POSITIONS):
            continue
        flow.anchor, ends = min(readers), set[Var]()
        if (maker := flow.free_maker(root)) and is_widening(maker):
            continue  # XLA would write the wider copy just for our pass.
        tree = Branches(flow, root, frame, ends)
        while tree.sums and (better := set(tree.better_ends())):
            tree = Branches(flow, root, frame, ends := ends | better)
        if not _is_worth_taking(tree):
            continue
        if pieces := pieces_of(tree, links):
            changes |= fold_norm(tree, links) or _replace(tree, pieces, links)
        else:
            flow.claimed.update(tree.taken)  # Nor is a later value of it taken for a root.
    return changes


def _scales(branch: Branch) -> bool:
    return any(step.kind == "scale" and isinstance(step.operand, Source) for step in branch.steps)


def _is_worth_taking(tree: Branches) -> bool:
    """Sums with no scale beside them are left to XLA, which may join them to other work."""
    if not (tree.sums and any(map(_scales, tree.values.values()))):
        return False
    spec = (0, len(tree.frame.shape) - 1, *range(1, len(tree.frame.shape) - 1))
    orders = [views.stored_order(branch.view, spec) for branch in tree.values.values()]
    # An ensemble's channels, and channel-first float64, are not kept channel-last.
    if dtype_of(tree.root) == jnp.float64 and orders[0] != sorted(orders[0]):
        return False
    return all(len(order) == len(set(order)) for order in orders)


def _replace(tree: Branches, pieces: Sequence[Piece], links: Links) -> Changes:
    flow, root = tree.flow, tree.root
    outside = [value for value in tree.values if tree.is_read_outside(value)]
    results = [value for value in outside if _scales(tree.values[value])]
    kept = tree.ancestors([value for value in outside if value not in results])
    removed = tree.taken - {at for value in kept for at in tree.values[value].positions}
    changes: Changes = {position: [] for position in removed}
    dtype = sum_dtype(dtype_of(root))
    wides = [Var(piece.value.aval.update(dtype=dtype, weak_type=False)) for piece in pieces]
    has_variance = any("square" in tree.values[value].kinds for value in tree.sums.values())

    def put(position: int, steps: Sequence[FoundStep], job: Job, outvars: list[Var]) -> None:
        invars = operands_of(steps)
        given = []
        for (value, frame), wide in zip(pieces, wides):
            known = []
            # A variance is not linear, so the layer need no longer be transposable.
            if isinstance(job, Sums) and not steps and has_variance:
                known = links.moments_of(value, frame, "sample" if job.by_sample else "channel")
            invars += [value, wide, *known]
            given.append(Given(frame, len(known)))
        flow.add_reader(position, invars)
        run = partial(run_pass, job, tuple(given), steps, [var.aval for var in outvars])
        changes[position] = [defer(flow.eqns[position], run, invars=invars, outvars=outvars)]

    for value in results:
        branch = tree.values[value]
        written = Written(tree.frame_of(value), dtype_of(value))
        put(branch.positions[-1], branch.steps, written, [value])
    for steps, positions, sums in tree.passes():
        put(positions[0], steps, sums, [flow.eqns[at].outvars[0] for at in positions])
    first = min(removed)
    for piece, wide in zip(pieces, wides):
        widening = defer(flow.eqns[first], widened, invars=[piece.value], outvars=[wide])
        changes[first].insert(0, widening)
    flow.claimed.update(removed)
    for value in results:
        _tell_readers(tree, value, pieces, links)
        changes |= _after_residual(flow, value, links)
    return changes


def _tell_readers(tree: Branches, value: Var, pieces: Sequence[Piece], links: Links) -> None:
    branch, source = tree.values[value], Source(tree.root, tree.frame.view)
    if len(pieces) == 1:
        links.tell_reader(value, branch.view, Making(source, tree.frame.shape, branch.steps))
    elif (axis := tree.frame_of(value).channel_axis()) is not None:
        sizes = tuple(piece.frame.shape[-1] for piece in pieces)
        for reader in links.readers_in_parts(value, axis, sizes):
            links.tell_parts(reader, sizes)


def _after_residual(flow: Dataflow, value: Var, links: Links) -> Changes:
    """The gradient of a block's sum goes to both its terms, so it is written once, by the pass that
    adds up those of its readers. An activation's derivative joins that pass if it can read the
    output: JAX's read the input, which XLA would have to write too."""
    position = flow.only_reader(value)
    if position is None or flow.eqns[position].primitive.name != "add":
        return {}
    eqn = flow.eqns[position]
    (added,) = eqn.outvars
    if flow.is_tangent(added) or {shape_of(atom) for atom in eqn.invars} != {shape_of(added)}:
        return {}
    found = activation_after(flow, added, None, ())
    steps: Steps = ()
    positions, result = [position], added
    if found:
        steps = (Step(found.step.kind, found.step.constant),)
        if found.step.operand is not None or steps[0].reads != "output":
            return {}
        positions, result = [position, *found.positions], found.result
    flow.claimed.update(positions)
    at_junction = steps == (Step("relu"),) and links.takes_derivative(result, *steps)
    new = defer(eqn, partial(add_residual, steps, at_junction, result.aval), outvars=[result])
    return {at: [] for at in positions} | {positions[-1]: [new]}
