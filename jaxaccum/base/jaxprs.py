"""Tracing a function to a jaxpr, asking what is in it, and running it an equation at a time."""

import collections
import contextlib
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.tree_util import Partial

from jaxaccum.base import compat, trees
from jaxaccum.base.compat import Atom, Equation, Jaxpr

Result = TypeVar("Result")
Values = list[Any]
Apply = Callable[[Equation, Values], Values]


class Program(NamedTuple):
    """Equations in an order in which they can run, and what is wanted of them."""

    equations: Sequence[Equation]
    results: Sequence[Atom]

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Program":
        body = compat.open_jaxpr(jaxpr)
        return cls(body.eqns, body.outvars)


class Scope:
    """The values of a jaxpr's variables, as far as it has run."""

    def __init__(self, jaxpr: Jaxpr, inputs: Values) -> None:
        body, constants = compat.open_jaxpr(jaxpr), getattr(jaxpr, "consts", ())
        self.values = dict(zip([*body.constvars, *body.invars], [*constants, *inputs]))

    def read(self, atoms: Sequence[Atom]) -> Values:
        return [x.val if isinstance(x, core.Literal) else self.values[x] for x in atoms]

    def write(self, variables: Sequence[Atom], values: Values) -> None:
        self.values.update(zip(variables, values))

    def run(self, equations: Sequence[Equation], apply: Apply | None = None) -> None:
        for eqn in equations:
            with located_at(eqn):
                self.write(eqn.outvars, (apply or as_written)(eqn, self.read(eqn.invars)))


def trace(thunk: Callable[[], Result]) -> tuple[Jaxpr, Callable[[Values], Result]]:
    """The jaxpr of `thunk`, and a function that builds its result from the jaxpr's.

    Results that are not traced arrays, such as strings, pass by the jaxpr.
    """

    def flat() -> tuple[Values, Partial]:
        arrays, rebuild = trees.pick(thunk(), trees.is_traced)
        return arrays, Partial(rebuild)  # A pytree without leaves, so it comes out as it is.

    jaxpr, (_, rebuild) = jax.make_jaxpr(flat, return_shape=True)()
    return jaxpr, rebuild


def evaluate(jaxpr: Jaxpr, inputs: Values, apply: Apply | None = None) -> Values:
    """The results of `jaxpr`, if `apply` computes each of its equations."""
    scope, program = Scope(jaxpr, inputs), Program.of(jaxpr)
    scope.run(program.equations, apply)
    return scope.read(program.results)


def as_written(eqn: Equation, operands: Values) -> Values:
    with eqn.ctx.manager:
        results = compat.bind(eqn, operands)
    return results if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def located_at(eqn: Equation) -> Iterator[None]:
    """Gives what is traced here the user's line and scopes of `eqn`, for profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def variables(atoms: Sequence[Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def readers_in(equations: Sequence[Equation]) -> dict[core.Var, list[Equation]]:
    """For each variable, the equations that read it. One that reads it twice stands twice."""
    readers = collections.defaultdict(list)
    for eqn in equations:
        for var in variables(eqn.invars):
            readers[var].append(eqn)
    return readers


def contains(eqn: Equation, wanted: Callable[[Equation], bool]) -> bool:
    """Whether `eqn` is wanted, or any equation in its bodies."""
    inner = (x for body in compat.bodies_of(eqn) for x in compat.open_jaxpr(body).eqns)
    return wanted(eqn) or any(contains(x, wanted) for x in inner)


def is_plain_jit(eqn: Equation) -> bool:
    """Whether `eqn` is a call that asks for no sharding, so that its body can stand in for it."""
    if eqn.primitive.name != "jit":
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def split_off(
    equations: Sequence[Equation], wanted: Sequence[Atom], *, with_effects: bool = False
) -> tuple[list[Equation], list[Equation]]:
    """The equations that the `wanted` values need, and the others, which can run after them.

    Side effects keep their order, so one that is needed brings along all that come before it.
    """
    needed, first, others = set(variables(wanted)), [], []
    for eqn in reversed(equations):
        has_effects = compat.has_side_effects(eqn)
        if not needed.isdisjoint(eqn.outvars) or (has_effects and with_effects):
            needed.update(variables(eqn.invars))
            with_effects |= has_effects
            first.append(eqn)
        else:
            others.append(eqn)
    return first[::-1], others[::-1]


_LIBRARIES = {"jax", "jaxaccum", "optax", "flax", "equinox"}


def users_line(calls: Iterable[tuple[str, int]]) -> str | None:
    """The first of these files and lines that is outside the libraries, as `file:line`."""
    return next((f"{file}:{line}" for file, line in calls if not _is_in_library(file)), None)


def _is_in_library(file: str) -> bool:
    """Whether the file is in one of the packages through which a user's step is traced."""
    packages = (x for x in pathlib.Path(file).parents if (x / "__init__.py").exists())
    return any(package.name in _LIBRARIES for package in packages)
