"""What the arrays of a program are made from, which tells where they are best made again."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend import core

from jaxaccum.base.compat import Atom, Equation
from jaxaccum.jaxpr import interpreter, primitives

# Unpacking a weight takes some twenty steps. A much longer chain is the model itself.
_LONGEST_CHAIN = 64
# A backward rule need not be linear, so it must see all its cotangents in one place.
_NOT_PLAIN = primitives.PRODUCTS | primitives.CONTROL_FLOW | {"custom_vjp_call", "pure_callback"}
_LINEAR = primitives.KEEPING_NOTHING | primitives.HANDING_ON | {"mul", "div"}
_AS_THEIR_BODIES = primitives.WITH_BODIES - {"custom_vjp_call"}


def must_run_once(eqn: Equation) -> bool:
    return interpreter.has_side_effects(eqn) or interpreter.has_primitive(eqn, {"rng_uniform"})


def count_products(eqn: Equation) -> int:
    return sum(x.primitive.name in primitives.PRODUCTS for x in interpreter.within(eqn))


def is_plain(eqn: Equation) -> bool:
    """Whether `eqn` costs little, and can be done in two places."""
    return not (must_run_once(eqn) or interpreter.has_primitive(eqn, _NOT_PLAIN))


@dataclasses.dataclass
class Sources:
    """A *source* is an input, or a result of work that is not plain, such as a product.

    An *early* array is made by plain work from the inputs alone, as a mask or an unpacked weight
    is. It need never be kept, since it can be made just before each use. The product of LoRA's thin
    matrices counts as such work, where it is merged into a weight.
    """

    makers: dict[core.Var, Equation] = dataclasses.field(default_factory=dict)
    largest: dict[core.Var, core.Var | None] = dataclasses.field(default_factory=dict)
    early: dict[core.Var, int] = dataclasses.field(default_factory=dict)  # With its chain's length.
    late: set[core.Var] = dataclasses.field(default_factory=set)  # Those that follow a product.

    @classmethod
    def of(cls, equations: Sequence[Equation]) -> "Sources":
        sources, factors = cls(), _only_multiplied(equations)
        for eqn in equations:
            sources.note(eqn, is_factor=factors.issuperset(eqn.outvars))
        return sources

    def note(self, eqn: Equation, *, is_factor: bool = False) -> None:
        operands = interpreter.variables(eqn.invars)
        self.makers.update(dict.fromkeys(eqn.outvars, eqn))
        is_late = not self.late.isdisjoint(operands)
        is_adapter = is_factor and not is_late and _is_of_low_rank(eqn)
        if is_late or (count_products(eqn) and not is_adapter):
            self.late.update(eqn.outvars)
        if not (is_adapter or is_plain(eqn)):
            self.largest.update((var, var) for var in eqn.outvars)
            return
        sources = (x for x in map(self.largest_source, operands) if x is not None)
        largest = max(sources, key=interpreter.size_of, default=None)
        self.largest.update(dict.fromkeys(eqn.outvars, largest))
        made = [x for x in operands if x in self.makers and not _is_slight(x)]
        chain = 1 + max((self.early.get(x, _LONGEST_CHAIN) for x in made), default=0)
        if chain < _LONGEST_CHAIN and not all(map(_is_slight, eqn.outvars)):
            self.early.update(dict.fromkeys(eqn.outvars, chain))

    def largest_source(self, var: core.Var) -> core.Var | None:
        return self.largest.get(var, var)

    def is_blown_up(self, var: core.Var) -> bool:
        """Whether it is made from smaller arrays only, as a mask or a broadcast is."""
        source = self.largest_source(var)
        return source is None or interpreter.size_of(source) < interpreter.size_of(var)

    def early_work(self, atoms: Sequence[Atom]) -> list[Equation]:
        """The equations that make the early ones among `atoms`, in an order in which they run."""
        found: dict[int, Equation] = {}

        def visit(atoms: Sequence[Atom]) -> None:
            for var in interpreter.variables(atoms):
                if var in self.early and id(eqn := self.makers[var]) not in found:
                    visit(eqn.invars)
                    found[id(eqn)] = eqn

        visit(atoms)
        return list(found.values())


def _is_of_low_rank(eqn: Equation) -> bool:
    products = [x for x in interpreter.within(eqn) if x.primitive.name in _NOT_PLAIN]
    return not must_run_once(eqn) and all(
        x.primitive.name == "dot_general"
        and sum(map(interpreter.size_of, x.invars)) < interpreter.size_of(x.outvars[0])
        for x in products
    )


def _only_multiplied(equations: Sequence[Equation]) -> set[core.Var]:
    """The arrays that go into products or layers with no more than a sum, a factor or a cast."""
    verdicts: dict[core.Var, bool] = {}
    for eqn in reversed(equations):
        inner = {x.primitive.name for x in interpreter.within(eqn)} - _AS_THEIR_BODIES
        hands_on = inner <= _LINEAR and all(verdicts.get(var) for var in eqn.outvars)
        is_fine = hands_on or not inner.isdisjoint(primitives.PRODUCTS)
        for var in interpreter.variables(eqn.invars):
            verdicts[var] = is_fine and verdicts.get(var, True)
    return {var for var, verdict in verdicts.items() if verdict}


def _is_slight(var: Atom) -> bool:
    """Scalars and keys are kept. Making a chain of keys again for each layer would be quadratic."""
    return interpreter.size_of(var) <= 2 or jax.dtypes.issubdtype(
        var.aval.dtype, jax.dtypes.prng_key
    )
