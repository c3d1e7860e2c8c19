"""The interpreter under every pass: it runs a jaxpr an equation at a time, and enters its bodies.

A pass says how some equations are computed, in ordinary JAX. All others run as written.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core, linear_util, source_info_util
from jax.tree_util import Partial

from jaxaccum.base import compat, trees
from jaxaccum.base.compat import Atom, Equation, Jaxpr
from jaxaccum.jaxpr import scopes
from jaxaccum.jaxpr.graph import Program, bodies_of

Result = TypeVar("Result")
Values = list[Any]
Apply = Callable[[Equation, Values], Values]
# A pass gives its results, and what it has decided. That has no arrays, so a trace hands it on.
Outcome = tuple[Values, list[Any]]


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


def with_bodies(eqn: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """`eqn`, with `change(body)` for each body."""

    def changed(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(changed, param))
        return change(param) if isinstance(param, core.Jaxpr | core.ClosedJaxpr) else param

    with eqn.ctx.manager:
        return eqn.replace(params={name: changed(x) for name, x in eqn.params.items()})


def retraced(body: Jaxpr, run: Callable[[Jaxpr, Values], Outcome]) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that can stand in the place of `body`, and what `run` has decided in it."""
    inputs = [var.aval for var in compat.open_jaxpr(body).invars]
    new, (_, decisions) = jax.make_jaxpr(lambda *x: run(body, list(x)), return_shape=True)(*inputs)
    return compat.like(body, new), decisions


def entered(eqn: Equation, run: Callable[[Jaxpr, Values], Outcome]) -> tuple[Equation, list[Any]]:
    """`eqn`, with the pass `run` applied to each of its bodies."""
    if eqn.primitive.name == "shard_map":
        mapped = mapped_like(eqn, lambda inputs: run(eqn.params["jaxpr"], inputs))
        return as_part(eqn, mapped, eqn.invars, eqn.outvars)
    decisions: list[Any] = []

    def change(body: Jaxpr) -> Jaxpr:
        new, own = retraced(body, run)
        decisions.extend(own)
        return new

    return with_bodies(eqn, change), decisions


def with_traced_rule(rule: Any, change: Callable[[Jaxpr], Jaxpr]) -> Any:
    """A custom rule that gives JAX a jaxpr when it is asked, with `change` applied to that."""

    def changed(call: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        with compat.with_open_bodies():
            jaxpr, constants, *rest = call(*args)
            new = change(core.ClosedJaxpr(jaxpr, constants))
        return new.jaxpr, new.consts, *rest

    return around_rule(rule, changed)


def around_rule(rule: Any, around: Callable[..., Any]) -> Any:
    """A rule in the form that JAX keeps it in, which calls `around(rule, *args)`."""
    if not isinstance(rule, linear_util.WrappedFun):
        return functools.partial(around, rule)
    wrapped = functools.partial(around, rule.call_wrapped)
    return linear_util.wrap_init(wrapped, debug_info=rule.debug_info)


def mapped_like(
    eqn: Equation, run: Callable[[Values], Outcome], **specs: Sequence[Any]
) -> Callable[[Values], Outcome]:
    """`run`, in a `shard_map` like `eqn`. A body that names its axes can be traced only there."""
    specs = eqn.params | specs
    return jax.shard_map(
        run,
        mesh=eqn.params["mesh"],
        in_specs=(list(specs["in_specs"]),),
        out_specs=(list(specs["out_specs"]), jax.P()),
        axis_names=compat.manual_axes(eqn),
        check_vma=eqn.params["check_vma"],
    )


def scan_operands(eqn: Equation, operands: Sequence[Any]) -> tuple[Values, Values, Values]:
    """A scan's constants, its carry and its stacks."""
    first, carried = compat.scan_counts(eqn)
    return [*operands[:first]], [*operands[first:][:carried]], [*operands[first + carried :]]


def scan_like(eqn: Equation, one_pass: Callable[..., Any], carry: Any, stacks: Any) -> Any:
    """`lax.scan`, in the direction of `eqn` and unrolled as far."""
    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    length = None if jax.tree.leaves(stacks) else eqn.params["length"]
    return jax.lax.scan(one_pass, carry, stacks, length, **options)


def opening(opens: Callable[[Equation], bool], otherwise: Apply | None = None) -> Apply:
    """Runs the body of each call that `opens` in its place, and any other equation `otherwise`."""

    def apply(eqn: Equation, operands: Values) -> Values:
        if not opens(eqn):
            return (otherwise or as_written)(eqn, operands)
        body = bodies_of(eqn)[0]
        scope, (equations, results) = Scope.of(body, operands), Program.of(body)
        # The body of a library's function does not know the user's line, but its call does.
        if scopes.is_in_library(compat.open_jaxpr(body).debug_info.func_filename or ""):
            calls = eqn.source_info.traceback
            equations = [
                x.replace(source_info=x.source_info.replace(traceback=calls)) for x in equations
            ]
        with eqn.ctx.manager:
            scope.run(equations, apply)
        return scope.read(results)

    return apply


# Holds a pass's own work in a list of equations. JAX never sees it.
_PART = core.Primitive("jaxaccum_part")


def as_part(
    like: Equation,
    run: Callable[[Values], Outcome],
    inputs: Sequence[Atom],
    results: Sequence[Atom],
) -> tuple[Equation, list[Any]]:
    """An equation at the line of `like` that computes `results` by `run`, and `run`'s decisions."""
    with like.ctx.manager:
        body, (_, decisions) = jax.make_jaxpr(run, return_shape=True)([x.aval for x in inputs])
    params = {"jaxpr": body, "stands_for": like.primitive.name}
    part = like.replace(primitive=_PART, params=params, invars=[*inputs], outvars=[*results])
    return part, decisions


def name_of(eqn: Equation) -> str:
    """That of its primitive, or for a part, that of the equation in whose place it stands."""
    return eqn.params["stands_for"] if eqn.primitive is _PART else eqn.primitive.name
