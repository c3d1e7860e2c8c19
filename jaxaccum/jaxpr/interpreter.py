"""The interpreter under every pass: it runs a jaxpr an equation at a time, and enters its bodies.

A pass says how some equations are computed, in ordinary JAX. All others run as written.
"""

import collections
import contextlib
import functools
import pathlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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

    @property
    def inputs(self) -> list[core.Var]:
        """What it reads or hands on, and does not make."""
        made = {var for eqn in self.equations for var in eqn.outvars}
        read = variables([*(x for eqn in self.equations for x in eqn.invars), *self.results])
        return list(dict.fromkeys(var for var in read if var not in made))


class Scope(NamedTuple):
    """The values of a jaxpr's variables, as far as it has run."""

    values: dict[core.Var, Any]

    @classmethod
    def of(cls, jaxpr: Jaxpr, inputs: Values) -> "Scope":
        body, constants = compat.open_jaxpr(jaxpr), compat.constants_of(jaxpr)
        return cls(dict(zip([*body.constvars, *body.invars], [*constants, *inputs])))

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
    scope, program = Scope.of(jaxpr, inputs), Program.of(jaxpr)
    scope.run(program.equations, apply)
    return scope.read(program.results)


def run_segment(segment: Program, inputs: Values) -> Values:
    """A part of a jaxpr as a function of its `inputs`, which a checkpoint or a loop can hold."""
    scope = Scope(dict(zip(segment.inputs, inputs, strict=True)))
    scope.run(segment.equations)
    return scope.read(segment.results)


def as_written(eqn: Equation, operands: Values) -> Values:
    with eqn.ctx.manager:
        if eqn.primitive is _PART:
            return evaluate(eqn.params["jaxpr"], operands)
        results = compat.bind(eqn, operands)
    return results if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def located_at(eqn: Equation) -> Iterator[None]:
    """Gives what is traced here the user's line and scopes of `eqn`, for profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def bodies_of(eqn: Equation) -> list[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    values = (x for p in eqn.params.values() for x in (p if type(p) is tuple else (p,)))
    return [x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def with_bodies(eqn: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """`eqn`, with `change(body)` for each body. For a `shard_map`, see `mapped_like`."""

    def changed(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(changed, param))
        return change(param) if isinstance(param, core.Jaxpr | core.ClosedJaxpr) else param

    with eqn.ctx.manager:
        return eqn.replace(params={name: changed(x) for name, x in eqn.params.items()})


def retraced(body: Jaxpr, run: Callable[[Values], Values]) -> Jaxpr:
    """A jaxpr that can stand in the place of `body`, and computes `run(inputs)`."""
    inputs = [var.aval for var in compat.open_jaxpr(body).invars]
    return compat.like(body, jax.make_jaxpr(lambda *inputs: run(list(inputs)))(*inputs))


def mapped_like(eqn: Equation, fn: Callable[..., Any], **specs: Any) -> Callable[..., Any]:
    """`fn`, in a `shard_map` like `eqn`. Only in there can a body that names its axes be traced."""
    return jax.shard_map(
        fn,
        mesh=eqn.params["mesh"],
        axis_names=compat.manual_axes(eqn),
        check_vma=eqn.params["check_vma"],
        **specs,
    )


def opening(opens: Callable[[Equation], bool], otherwise: Apply | None = None) -> Apply:
    """Runs the body of each call that `opens` in its place, and any other equation `otherwise`."""

    def apply(eqn: Equation, operands: Values) -> Values:
        if not opens(eqn):
            return (otherwise or as_written)(eqn, operands)
        body = bodies_of(eqn)[0]
        scope, (equations, results) = Scope.of(body, operands), Program.of(body)
        # The body of a library's function does not know the user's line, but its call does.
        if _is_in_library(compat.open_jaxpr(body).debug_info.func_filename or ""):
            calls = eqn.source_info.traceback
            equations = [
                x.replace(source_info=x.source_info.replace(traceback=calls)) for x in equations
            ]
        with eqn.ctx.manager:
            scope.run(equations, apply)
        return scope.read(results)

    return apply


def inlined(jaxpr: Jaxpr, inputs: Values, opens: Callable[[Equation], bool]) -> Jaxpr:
    """`jaxpr` at those inputs, with the bodies of the calls that `opens` in their place."""
    return jax.make_jaxpr(lambda: evaluate(jaxpr, inputs, opening(opens)))()


# Holds a pass's own work in a list of equations. JAX never sees it.
_PART = core.Primitive("jaxaccum_part")


def as_part(
    like: Equation, fn: Callable[[Values], Values], inputs: Sequence[Atom], results: Sequence[Atom]
) -> Equation:
    """An equation at the line of `like`, which computes `results` as `fn(inputs)`."""
    with like.ctx.manager:
        body = jax.make_jaxpr(lambda *values: fn(list(values)))(*(x.aval for x in inputs))
    params = {"jaxpr": body, "stands_for": like.primitive.name}
    return like.replace(primitive=_PART, params=params, invars=list(inputs), outvars=list(results))


def name_of(eqn: Equation) -> str:
    """That of its primitive, or for a part, that of the equation in whose place it stands."""
    return eqn.params["stands_for"] if eqn.primitive is _PART else eqn.primitive.name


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


def readers_in(equations: Sequence[Equation]) -> dict[core.Var, list[Equation]]:
    """For each variable, the equations that read it. One that reads it twice stands twice."""
    readers = collections.defaultdict(list)
    for eqn in equations:
        for var in variables(eqn.invars):
            readers[var].append(eqn)
    return readers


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


def scopes_of(eqn: Equation) -> str:
    """The names of the `jax.named_scope`s and of the transformations around `eqn`."""
    return str(eqn.source_info.name_stack)


def lines_of(eqn: Equation) -> list[tuple[str, int]]:
    """The files and lines of the calls that made `eqn`, the innermost first."""
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


_LIBRARIES = {"jax", "jaxaccum", "optax", "flax", "equinox", "keras"}


def users_line(calls: Iterable[tuple[str, int]]) -> str | None:
    """The first of these files and lines that is outside the libraries, as `file:line`."""
    return next((f"{file}:{line}" for file, line in calls if not _is_in_library(file)), None)


@functools.cache
def _is_in_library(file: str) -> bool:
    """Whether the file is in one of the packages through which a user's step is traced."""
    packages = (x for x in pathlib.Path(file).parents if (x / "__init__.py").exists())
    return any(package.name in _LIBRARIES for package in packages)
