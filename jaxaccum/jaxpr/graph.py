"""Equations as a graph: who makes each variable, who reads it, and what a result needs."""

import collections
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from jaxaccum.base import compat
from jaxaccum.base.compat import Atom, Equation, Jaxpr


class Program(NamedTuple):
    """Equations in an order in which they can run, and what is wanted of them."""

    equations: Sequence[Equation]
    results: Sequence[Atom]

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Program":
        body = compat.open_jaxpr(jaxpr)
        return cls(body.eqns, body.outvars)

    def pruned(self) -> "Program":
        """Without the equations that neither a result nor a side effect needs."""
        return Program(split_off(*self, with_effects=True)[0], self.results)

    @property
    def inputs(self) -> list[core.Var]:
        """What it reads or hands on, and does not make."""
        made = {var for eqn in self.equations for var in eqn.outvars}
        read = variables([*(x for eqn in self.equations for x in eqn.invars), *self.results])
        return list(dict.fromkeys(var for var in read if var not in made))


class Graph:
    """A pass that rewrites its program keeps this up to date with `add` and `remove`."""

    def __init__(self, program: Program) -> None:
        self.results = collections.Counter(variables(program.results))
        self.makers: dict[core.Var, Equation] = {}
        # An equation that reads a variable twice stands twice.
        self.readers: dict[core.Var, list[Equation]] = collections.defaultdict(list)
        for eqn in program.equations:
            self.add(eqn)

    def add(self, eqn: Equation) -> None:
        self.makers.update(dict.fromkeys(eqn.outvars, eqn))
        for var in variables(eqn.invars):
            self.readers[var].append(eqn)

    def remove(self, eqn: Equation) -> None:
        for var in variables(eqn.invars):
            self.readers[var] = [x for x in self.readers[var] if x is not eqn]

    def maker(self, atom: Atom) -> Equation | None:
        return self.makers.get(atom) if isinstance(atom, core.Var) else None

    def reads(self, atom: Atom) -> int:
        """How often it is read, also as a result."""
        return len(self.readers[atom]) + self.results[atom] if isinstance(atom, core.Var) else 0

    def before(self, atom: Atom, names: Collection[str]) -> tuple[Atom, list[Equation]]:
        """Sees through such primitives as casts. Gives their first operand, and them in order."""
        passed: list[Equation] = []
        while (eqn := self.maker(atom)) and eqn.primitive.name in names:
            atom, passed = eqn.invars[0], [eqn, *passed]
        return atom, passed


def split_off(
    equations: Sequence[Equation], wanted: Sequence[Atom], *, with_effects: bool = False
) -> tuple[list[Equation], list[Equation]]:
    """The equations that the `wanted` values need, and the others, which can run after them.

    Side effects keep their order, so one that is needed brings along all that come before it.
    """
    needed, first, others = set(variables(wanted)), [], []
    for eqn in reversed(equations):
        has_effects = has_side_effects(eqn)
        if not needed.isdisjoint(eqn.outvars) or (has_effects and with_effects):
            needed.update(variables(eqn.invars))
            with_effects |= has_effects
            first.append(eqn)
        else:
            others.append(eqn)
    return first[::-1], others[::-1]


def bodies_of(eqn: Equation) -> list[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    values = (x for p in eqn.params.values() for x in (p if type(p) is tuple else (p,)))
    return [x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def within(eqn: Equation) -> Iterator[Equation]:
    """`eqn`, and every equation in its bodies."""
    yield eqn
    for body in bodies_of(eqn):
        for inner in Program.of(body).equations:
            yield from within(inner)


def contains(eqn: Equation, wanted: Callable[[Equation], bool]) -> bool:
    return any(map(wanted, within(eqn)))


def has_primitive(eqn: Equation, names: Collection[str]) -> bool:
    return contains(eqn, lambda x: x.primitive.name in names)


def is_plain_jit(eqn: Equation) -> bool:
    """Whether `eqn` is a call that asks for no sharding, so that its body can stand in for it."""
    if eqn.primitive.name != "jit":
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def has_side_effects(eqn: Equation) -> bool:
    """JAX also records the use of a mesh axis as an effect, in a class that it does not export."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def variables(atoms: Sequence[Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def size_of(atom: Atom) -> int:
    """Its number of elements. A reference or a token has none."""
    return atom.aval.size if isinstance(atom.aval, jax.core.ShapedArray) else 0


def bytes_of(atom: Atom) -> int:
    return size_of(atom) and size_of(atom) * atom.aval.dtype.itemsize
