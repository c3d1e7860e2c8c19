"""`recompute`: a function that keeps few arrays for its backward pass, and holds no large one.

The function is traced, and its jaxpr and each body in it get the same two changes. regions.py puts
the large arrays into loops over tiles. segments.py then puts the equations into checkpoints.
"""

import dataclasses
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxaccum.base import arguments, compat, nnx_objects
from jaxaccum.base.compat import Equation, Jaxpr
from jaxaccum.jaxpr import interpreter, primitives
from jaxaccum.jaxpr.interpreter import Program, Scope, Values
from jaxaccum.passes.recompute import regions
from jaxaccum.passes.recompute.checkpoints import run_in_segments
from jaxaccum.passes.recompute.provenance import Sources, count_products, must_run_once
from jaxaccum.passes.recompute.tile_loop import Piece, Region, Span
from jaxaccum.passes.recompute.tile_rules import Cut, Tile

P = ParamSpec("P")
R = TypeVar("R")

TILE_BYTES = 2**27
_ENTERED = primitives.WITH_BODIES - primitives.CUSTOM_RULES - primitives.ANNOTATED_CALLS
# Under `AS_WRITTEN(True)`, `recompute` does nothing, so that a loss can be read. JAX keeps what it
# traces there apart in its caches.
AS_WRITTEN = jax.make_user_context(False)


def recompute(fn: Callable[P, R], *, tile_bytes: int = TILE_BYTES) -> Callable[P, R]:
    """Makes the gradient of `fn` take little memory, with no change to the model.

    Few arrays are kept for the backward pass, and the rest are computed again. An array above
    `tile_bytes` that can be cut, such as attention's scores or the logits, exists only a tile at a
    time. The results, the gradients and the random numbers are those of `fn`, within rounding. As
    under `jit`, `fn` cannot branch on array values.

    Args:
        fn: A loss, with its model. Logits that `fn` returns have to exist whole. NNX objects that
            it changes must be `fn` itself or among its arguments.
        tile_bytes: The size of the largest array in a tile, by default 128 MiB. A few such arrays
            exist at once. Smaller tiles need less memory and more time.

    Returns:
        A function with the signature of `fn`. Differentiate it inside a jitted step.

    Example:
        >>> loss_fn = lambda w, x: jax.nn.logsumexp(x @ w, axis=1).mean()
        >>> w, x = jnp.zeros((8, 4096)), jnp.ones((4096, 8))  # The logits take 64 MiB.
        >>> step = jax.jit(jax.grad(jaxaccum.recompute(loss_fn, tile_bytes=2**20)))
        >>> step.lower(w, x).compile().memory_analysis().temp_size_in_bytes < 2**23
        True
    """
    arguments.function("fn", fn)
    whole = _Pass(arguments.positive_int("tile_bytes", tile_bytes))

    def run(call: Callable[[], Any]) -> Any:
        with compat.with_open_bodies():
            jaxpr, rebuild = interpreter.trace(call)
            return rebuild(whole.run(jaxpr, []))

    @wraps(fn, updated=())
    def recomputing(*args: P.args, **kwargs: P.kwargs) -> R:
        if AS_WRITTEN.value:
            return fn(*args, **kwargs)
        return nnx_objects.call_through(run, fn, args, kwargs)

    return recomputing


@dataclasses.dataclass(frozen=True)
class _Pass:
    tile_bytes: int
    repeats: int = 1  # How often the loops around it run the jaxpr.
    has_segments: bool = True  # False where a checkpoint holds the whole jaxpr already.

    def run(self, jaxpr: Jaxpr, inputs: Values) -> Values:
        flatten = interpreter.opening(self._opens, _simplified)
        flat = jax.make_jaxpr(lambda: interpreter.evaluate(jaxpr, inputs, flatten))()
        scope, (equations, results) = Scope.of(flat, []), Program.of(flat)
        equations = interpreter.split_off(equations, results, with_effects=True)[0]
        sources = Sources.of(equations)
        equations = [self._entered(eqn, sources) for eqn in equations]
        equations = interpreter.split_off(equations, results, with_effects=True)[0]
        equations = regions.tiled(Program(equations, results), self.tile_bytes)
        if self.has_segments:
            run_in_segments(Program(equations, results), scope, self.repeats)
        else:
            scope.run(equations)
        return scope.read(results)

    def _run_traced(self, thunk: Callable[[], Values]) -> Values:
        return self.run(jax.make_jaxpr(thunk)(), [])

    def _is_large(self, atom: compat.Atom) -> bool:
        """Whether it would be in float32. A mask goes with scores of that type."""
        return 4 * interpreter.size_of(atom) > self.tile_bytes

    def _opens(self, eqn: Equation) -> bool:
        """A checkpoint stays, unless it would part a large array from its readers or its maker."""
        if eqn.primitive.name != primitives.CHECKPOINT or must_run_once(eqn):
            return interpreter.is_plain_jit(eqn)
        if count_products(eqn) < 2:
            return any(map(self._is_large, (*eqn.invars, *eqn.outvars)))
        shapes = {x.aval.shape for x in eqn.invars}
        return any(self._is_large(x) and x.aval.shape not in shapes for x in eqn.outvars)

    def _entered(self, eqn: Equation, sources: Sources) -> Equation:
        """`eqn`, with this pass run on its bodies."""
        name = eqn.primitive.name
        if name == "scan" and eqn.params["length"]:
            return self._scan(eqn, sources)
        if name == "slice" and eqn.outvars[0] in sources.early:
            return _sliced_first(eqn, sources)
        if name not in _ENTERED or not count_products(eqn):
            return eqn
        if name == primitives.CHECKPOINT:
            return eqn if must_run_once(eqn) else self._checkpoint(eqn, sources)
        if name == "shard_map":
            return self._shard_map(eqn)
        if (
            name == "cond"
            and not compat.COND_KEEPS_KEYS
            and interpreter.contains(eqn, _reads_a_key)
        ):
            return eqn
        # A `while` has no backward pass.
        inner = dataclasses.replace(self, has_segments=self.has_segments and name != "while")
        return interpreter.with_bodies(
            eqn, lambda x: interpreter.retraced(x, partial(inner.run, x))
        )

    def _shard_map(self, eqn: Equation) -> Equation:
        specs = {key: tuple(eqn.params[key]) for key in ("in_specs", "out_specs")}
        body = eqn.params["jaxpr"]
        mapped = interpreter.mapped_like(eqn, lambda *x: tuple(self.run(body, list(x))), **specs)
        return interpreter.as_part(eqn, lambda x: list(mapped(*x)), eqn.invars, eqn.outvars)

    def _checkpoint(self, eqn: Equation, sources: Sources) -> Equation:
        """Takes in the early work for its operands, which would otherwise be kept."""
        early = Program(sources.early_work(eqn.invars), eqn.invars)
        inner = dataclasses.replace(self, has_segments=False)

        def body(values: Values) -> Values:
            return interpreter.evaluate(eqn.params["jaxpr"], interpreter.run_segment(early, values))

        run = jax.checkpoint(
            lambda values: inner._run_traced(partial(body, values)),
            prevent_cse=eqn.params["prevent_cse"] is not False,
            policy=eqn.params["policy"],
        )
        return interpreter.as_part(eqn, run, early.inputs, eqn.outvars)

    def _scan(self, eqn: Equation, sources: Sources) -> Equation:
        """Takes in the early work for any large mask, and for its stacks a layer at a time."""
        length, (constant_count, carry_count) = eqn.params["length"], compat.scan_counts(eqn)
        constants, rest = eqn.invars[:constant_count], eqn.invars[constant_count:]
        carried = rest[:carry_count]
        stacks = [Piece(var, Cut(0, 0, length)) for var in rest[carry_count:]]
        masks = filter(
            sources.is_blown_up, filter(self._is_large, interpreter.variables(constants))
        )
        early, layer = Program(sources.early_work(list(masks)), constants), Region()
        for stack in stacks:
            regions.pull(layer, stack, sources, sources.early.__contains__)
        given = [stack for stack in stacks if stack not in layer.made]
        read = [*carried, *early.inputs, *(piece.var for piece in (*given, *layer.inputs))]
        inputs = list(dict.fromkeys(interpreter.variables(read)))
        inner = dataclasses.replace(self, repeats=self.repeats * length, has_segments=True)

        def run(values: Values) -> Values:
            scope, span = Scope(dict(zip(inputs, values))), Span(0, length, 1)
            whole = {piece: scope.values[piece.var] for piece in layer.inputs if not piece.cut}
            cut = {piece: piece.cut for piece in layer.inputs if piece.cut}

            def body(carry: Values, position: jax.Array, entries: Values, tiles: Values) -> Values:
                made = layer.run(whole | dict(zip(cut, tiles)), Tile(position, 1))
                own = dict(zip(given, entries))
                entries = [own[x] if x in own else jnp.squeeze(made[x], 0) for x in stacks]
                fixed = interpreter.run_segment(early, scope.read(early.inputs))
                return interpreter.evaluate(eqn.params["jaxpr"], [*fixed, *carry, *entries])

            def one_pass(carry: Values, scanned: Any) -> tuple[Values, Values]:
                results = inner._run_traced(partial(body, carry, *scanned))
                return results[:carry_count], results[carry_count:]

            tiles = [span.stacked(scope.values[piece.var], own) for piece, own in cut.items()]
            carry, results = jax.lax.scan(
                one_pass,
                scope.read(carried),
                (span.starts, scope.read([stack.var for stack in given]), tiles),
                reverse=eqn.params["reverse"],
                unroll=eqn.params["unroll"],
            )
            return [*carry, *results]

        return interpreter.as_part(eqn, run, inputs, eqn.outvars)


def _reads_a_key(eqn: Equation) -> bool:
    return any(
        jax.dtypes.issubdtype(x.aval.dtype, jax.dtypes.prng_key)
        for x in eqn.invars
        if interpreter.size_of(x)
    )


def _simplified(eqn: Equation, operands: Values) -> Values:
    """Runs an equation in a form that is easier to cut. No rule cuts an empty array."""
    name, results = eqn.primitive.name, [x.aval for x in eqn.outvars]
    if name == "concatenate":
        return interpreter.as_written(eqn, [x for x in operands if jnp.size(x)] or operands)
    if name == "slice" and not results[0].size:
        return [jax.lax.full_like(operands[0], 0, shape=results[0].shape)]
    if name != "unstack":
        return interpreter.as_written(eqn, operands)
    # Each layer is taken out of its stack by itself, so that each can be taken where it is used.
    indices, axis = range(len(eqn.outvars)), eqn.params["axis"]
    return [jax.lax.index_in_dim(operands[0], index, axis, keepdims=False) for index in indices]


def _sliced_first(eqn: Equation, sources: Sources) -> Equation:
    """For one layer of a stack, does the early work on that layer alone."""
    (old,), (new,) = eqn.invars, eqn.outvars
    layer, piece = Region(), Piece(new, Cut(0, 0, 1))
    if new.aval.shape[:1] == (1,) and old in sources.early:
        regions.pull(layer, piece, sources, sources.early.__contains__)
    if len(layer.steps) < 2:
        return eqn

    def run(values: Values) -> Values:
        given = zip(layer.inputs, values)
        tiles = {
            x: Span(0, 1, 1).stacked(value, x.cut)[0] if x.cut else value for x, value in given
        }
        return [layer.run(tiles, Tile(0, 1))[piece]]

    return interpreter.as_part(eqn, run, [x.var for x in layer.inputs], [new])
