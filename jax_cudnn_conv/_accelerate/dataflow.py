"""Who makes and who reads each variable, and which equations a layer may still take."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jax.extend.core.primitives import conv_general_dilated_p

from .constants import Fillings, host_arrays
from .equations import CAST, RETYPINGS, Changes, is_elementwise, is_reduction, is_view, opened

# Every search stops after this many equations, which keeps matching linear in the jaxpr's size.
REACH = 24
# These make a NaN only from an infinity. Other arithmetic always stays for checkify to look at.
_MAY_GO_IF_UNUSED = ("add", "mul")


class Dataflow:
    def __init__(self, jaxpr: Any, eqns: Sequence[JaxprEqn], tangents: int = 0) -> None:
        """`eqns` stand for the jaxpr's own. The last `tangents` of its inputs are tangents."""
        inputs, results = opened(jaxpr).invars, opened(jaxpr).outvars
        self.eqns = eqns
        self.host_arrays = host_arrays(jaxpr, eqns)
        self._fillings = Fillings(eqns)
        self.maker: dict[Var, int] = {}
        # By position. A result of the jaxpr counts as read after its last equation.
        self.readers: dict[Var, set[int]] = defaultdict(set)
        # Equations that are part of a layer already. The jaxpr's results are never free to take.
        self.claimed = {len(eqns)}
        # The convolution whose layer is being matched.
        self.anchor = 0
        for position, eqn in enumerate(eqns):
            self.maker.update(dict.fromkeys(eqn.outvars, position))
        self.add_reader(len(eqns), results)
        # The last layer of a loop may feed a residual stream that nothing reads.
        self._unused: set[int] = set()
        for position, eqn in reversed(list(enumerate(eqns))):
            if eqn.primitive.name in _MAY_GO_IF_UNUSED and not self.readers[eqn.outvars[0]]:
                self._unused.add(position)
            else:
                self.add_reader(position, eqn.invars)
        self._tangents = set(inputs[len(inputs) - tangents :])
        for eqn in eqns if tangents else ():
            if any(map(self.is_tangent, eqn.invars)):
                self._tangents.update(eqn.outvars)
        self._donations = list(accumulate(any(e.params.get("donated_invars", ())) for e in eqns))

    def add_reader(self, position: int, atoms: Sequence[Any]) -> None:
        for atom in atoms:
            if isinstance(atom, Var):
                self.readers[atom].add(position)

    def stranded(self, changes: Changes) -> Changes:
        """Removes the unused equations whose operands `changes` do not make in time. The others
        stay, since that is how a call of ours shows its result to checkify."""
        removed: Changes = {}
        missing = set(self.maker)
        for position, eqn in enumerate(self.eqns):
            lacks = any(isinstance(atom, Var) and atom in missing for atom in eqn.invars)
            if lacks and position in self._unused and position not in changes:
                removed[position] = []
            else:
                missing -= {var for new in changes.get(position, [eqn]) for var in new.outvars}
        return removed

    def is_tangent(self, atom: Any) -> bool:
        return isinstance(atom, Var) and atom in self._tangents

    def is_free(self, position: int) -> bool:
        return position not in self.claimed and self.is_like_anchor(position)

    def is_like_anchor(self, position: int) -> bool:
        """A layer runs in one context, and reads its inputs late, so not after their donation."""
        return (
            self.eqns[position].ctx == self.eqns[self.anchor].ctx
            and self._donations[position] == self._donations[self.anchor]
        )

    def only_reader(self, var: Var) -> int | None:
        readers = self.readers[var]
        return min(readers) if len(readers) == 1 and self.is_free(min(readers)) else None

    def made_by(self, atom: Any) -> JaxprEqn | None:
        position = self.maker.get(atom) if isinstance(atom, Var) else None
        return None if position is None else self.eqns[position]

    def free_maker(self, atom: Any) -> JaxprEqn | None:
        eqn = self.made_by(atom)
        return eqn if eqn and self.is_free(self.maker[atom]) else None

    def constant(self, atom: Any) -> float | None:
        """The one real number that fills it, if that is known."""
        return self._fillings.of(atom)

    def is_in_memory(self, atom: Any, use: Collection[int]) -> bool:
        """Whether it is written out in any case, so that XLA cannot fuse its making with `use`."""
        for _ in range(REACH):
            eqn = self.made_by(atom)
            if not eqn or eqn.primitive is conv_general_dilated_p or not eqn.invars:
                return True
            if self.maker[atom] in self.claimed or not self.readers[atom] <= set(use):
                return True
            if not (is_view(eqn) or eqn.primitive.name in RETYPINGS):
                break
            atom, use = eqn.invars[0], [self.maker[atom]]
        return False

    def goes_on(self, var: Var) -> bool:
        """Whether only elementwise work and reductions read it, which XLA fuses with its making."""
        waiting = [var]
        for _ in range(REACH):
            for position in self.readers[waiting.pop()]:
                if position in self.claimed:
                    return False
                eqn = self.eqns[position]
                if is_view(eqn) or eqn.primitive.name in (CAST, *RETYPINGS):
                    waiting.append(eqn.outvars[0])
                elif not (is_elementwise(eqn) or is_reduction(eqn)):
                    return False
            if not waiting:
                break
        return True
