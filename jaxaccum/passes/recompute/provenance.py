"""What the arrays of a program are made from, which tells where they are best made again."""

from collections.abc import Sequence

import jax
from jax.extend import core

from jaxaccum.base.compat import Atom, Equation
from jaxaccum.jaxpr import primitives
from jaxaccum.jaxpr.graph import (
    Graph,
    Program,
    has_primitive,
    has_side_effects,
    size_of,
    variables,
    within,
)

# Unpacking a weight takes some twenty steps. A much longer chain is the model itself.
_LONGEST_CHAIN = 64
# A backward rule need not be linear, so it must see all its cotangents in one place.
_NOT_PLAIN = primitives.PRODUCTS | primitives.CONTROL_FLOW | {"custom_vjp_call", "pure_callback"}
_LINEAR = primitives.KEEPING_NOTHING | primitives.HANDING_ON | {"mul", "div"}
_AS_THEIR_BODIES = primitives.WITH_BODIES - {"custom_vjp_call"}


def must_run_once(eqn: Equation) -> bool:
    return has_side_effects(eqn) or has_primitive(eqn, {"rng_uniform"})


def count_products(eqn: Equation) -> int:
    return sum(x.primitive.name in primitives.PRODUCTS for x in within(eqn))


def is_plain(eqn: Equation) -> bool:
    """Whether `eqn` costs little, and can be done in two places."""
    return not (must_run_once(eqn) or has_primitive(eqn, _NOT_PLAIN))


class Provenance(Graph):
    """A *source* is an input, or a result of work that is not plain, such as a product.

    A *remade* array comes from the inputs alone by plain work, like a mask or an unpacked weight.
    It need never be kept, since it can be made just before each use. The product of LoRA's thin
    matrices counts as such work, where it is merged into a weight.
    """

    def __init__(self, program: Program) -> None:
        self.largest: dict[core.Var, core.Var | None] = {}  # Each array's largest source.
        self.remade: dict[core.Var, int] = {}  # With the number of equations in its chain.
        self.activations: set[core.Var] = set()  # The arrays that follow a product.
        self._factors = _only_multiplied(program.equations)
        super().__init__(program)

    def add(self, eqn: Equation) -> None:
        super().add(eqn)
        operands = variables(eqn.invars)
        is_activation = not self.activations.isdisjoint(operands)
        is_adapter = (
            self._factors.issuperset(eqn.outvars) and not is_activation and _is_of_low_rank(eqn)
        )
        if is_activation or (count_products(eqn) and not is_adapter):
            self.activations.update(eqn.outvars)
        if not (is_adapter or is_plain(eqn)):
            self.largest.update((var, var) for var in eqn.outvars)
            return
        sources = (x for x in map(self.largest_source, operands) if x is not None)
        largest = max(sources, key=size_of, default=None)
        self.largest.update(dict.fromkeys(eqn.outvars, largest))
        made = [x for x in operands if x in self.makers and not _is_slight(x)]
        chain = 1 + max((self.remade.get(x, _LONGEST_CHAIN) for x in made), default=0)
        if chain < _LONGEST_CHAIN and not all(map(_is_slight, eqn.outvars)):
            self.remade.update(dict.fromkeys(eqn.outvars, chain))

    def largest_source(self, var: core.Var) -> core.Var | None:
        return self.largest.get(var, var)

    def is_blown_up(self, var: core.Var) -> bool:
        """Whether it is made from smaller arrays only, as a mask or a broadcast is."""
        source = self.largest_source(var)
        return source is None or size_of(source) < size_of(var)

    def remaking(self, atoms: Sequence[Atom]) -> list[Equation]:
        """The equations that make the remade ones among `atoms`, in an order in which they run."""
        found: dict[int, Equation] = {}

        def visit(atoms: Sequence[Atom]) -> None:
            for var in variables(atoms):
                if var in self.remade and id(eqn := self.makers[var]) not in found:
                    visit(eqn.invars)
                    found[id(eqn)] = eqn

        visit(atoms)
        return list(found.values())


def _is_of_low_rank(eqn: Equation) -> bool:
    products = [x for x in within(eqn) if x.primitive.name in _NOT_PLAIN]
    return not must_run_once(eqn) and all(
        x.primitive.name == "dot_general" and sum(map(size_of, x.invars)) < size_of(x.outvars[0])
        for x in products
    )


def _only_multiplied(equations: Sequence[Equation]) -> set[core.Var]:
    """The arrays that go into products or layers with no more than a sum, a factor or a cast."""
    verdicts: dict[core.Var, bool] = {}
    for eqn in reversed(equations):
        inner = {x.primitive.name for x in within(eqn)} - _AS_THEIR_BODIES
        hands_on = inner <= _LINEAR and all(verdicts.get(var) for var in eqn.outvars)
        is_fine = hands_on or not inner.isdisjoint(primitives.PRODUCTS)
        for var in variables(eqn.invars):
            verdicts[var] = is_fine and verdicts.get(var, True)
    return {var for var, verdict in verdicts.items() if verdict}


def _is_slight(var: Atom) -> bool:
    """Scalars and keys are kept. Making a chain of keys again for each layer would be quadratic."""
    return size_of(var) <= 2 or jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key)
