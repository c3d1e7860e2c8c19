"""`recompute`: a function that keeps few arrays for its backward pass, and holds no large one.

The function is traced, and its jaxpr and each body in it get the same two changes. regions.py puts
the large arrays into loops over tiles. checkpoints.py then puts the equations into checkpoints.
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
from jaxaccum.jaxpr.graph import Program, contains, is_plain_jit, size_of, variables
from jaxaccum.jaxpr.interpreter import Outcome, Scope, Values
from jaxaccum.passes.recompute import regions
from jaxaccum.passes.recompute.checkpoints import run_in_segments
from jaxaccum.passes.recompute.explanation import Explanation
from jaxaccum.passes.recompute.provenance import Provenance, count_products, must_run_once
from jaxaccum.passes.recompute.tile_loop import Piece, Region, Tiles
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
            return rebuild(whole.run(jaxpr, [])[0])

    @wraps(fn, updated=())
    def recomputing(*args: P.args, **kwargs: P.kwargs) -> R:
        if AS_WRITTEN.value:
            return fn(*args, **kwargs)
        return nnx_objects.call_through(run, fn, args, kwargs)

    return recomputing


def explained(fn: Callable[..., Any], *args: Any, tile_bytes: int = TILE_BYTES) -> Explanation:
    """What `recompute` would decide for `fn` at these arrays or shapes."""

    def decide(*args: Any) -> list[Explanation]:
        with compat.with_open_bodies():
            with AS_WRITTEN(True):
                jaxpr, _ = interpreter.trace(lambda: fn(*args))
            return _Pass(tile_bytes).run(jaxpr, [])[1]

    return Explanation.of(jax.eval_shape(decide, *args))


@dataclasses.dataclass(frozen=True)
class _Pass:
    tile_bytes: int
    repeats: int = 1  # How often the loops around it run the jaxpr.
    has_segments: bool = True  # False where a checkpoint holds the whole jaxpr already.

    def run(self, jaxpr: Jaxpr, inputs: Values) -> Outcome:
        return self._run_traced(partial(interpreter.evaluate, jaxpr, inputs, self._flattening))

    @property
    def _flattening(self) -> interpreter.Apply:
        return interpreter.opening(self._opens, _simplified)

    def _run_traced(self, flat_call: Callable[[], Values]) -> Outcome:
        flat = jax.make_jaxpr(flat_call)()
        scope, program = Scope.of(flat, []), Program.of(flat).pruned()
        graph = Provenance(program)
        entered = [self._entered(eqn, graph) for eqn in program.equations]
        program = program._replace(equations=[eqn for eqn, _ in entered]).pruned()
        program, decided = regions.tiled(program, self.tile_bytes)
        if self.has_segments:
            run_in_segments(program, scope, self.repeats)
        else:
            scope.run(program.equations)
        return scope.read(program.results), [*(x for _, own in entered for x in own), *decided]

    def _is_large(self, atom: compat.Atom) -> bool:
        """Whether it would be in float32. A mask goes with scores of that type."""
        return 4 * size_of(atom) > self.tile_bytes

    def _opens(self, eqn: Equation) -> bool:
        """A checkpoint stays, unless it would part a large array from its readers or its maker."""
        if eqn.primitive.name != primitives.CHECKPOINT or must_run_once(eqn):
            return is_plain_jit(eqn)
        if count_products(eqn) < 2:
            return any(map(self._is_large, (*eqn.invars, *eqn.outvars)))
        shapes = {x.aval.shape for x in eqn.invars}
        return any(self._is_large(x) and x.aval.shape not in shapes for x in eqn.outvars)

    def _entered(self, eqn: Equation, graph: Provenance) -> tuple[Equation, list[Explanation]]:
        """`eqn`, with this pass run on its bodies."""
        name = eqn.primitive.name
        if name == "scan" and eqn.params["length"]:
            return self._scan(eqn, graph)
        if name == "slice" and eqn.outvars[0] in graph.remade:
            return _sliced_first(eqn, graph), []
        if name not in _ENTERED or not count_products(eqn):
            return eqn, []
        if name == primitives.CHECKPOINT:
            return (eqn, []) if must_run_once(eqn) else self._checkpoint(eqn, graph)
        if name == "cond" and not compat.COND_KEEPS_KEYS and contains(eqn, _reads_a_key):
            return eqn, []
        # A `while` has no backward pass.
        inner = dataclasses.replace(self, has_segments=self.has_segments and name != "while")
        return interpreter.entered(eqn, inner.run)

    def _checkpoint(self, eqn: Equation, graph: Provenance) -> tuple[Equation, list[Explanation]]:
        """Remakes its operands inside, where they are not kept."""
        remaking = Program(graph.remaking(eqn.invars), eqn.invars)
        inner = dataclasses.replace(self, has_segments=False)

        def body(values: Values) -> Values:
            operands = interpreter.run_segment(remaking, values)
            return interpreter.evaluate(eqn.params["jaxpr"], operands, self._flattening)

        run = jax.checkpoint(
            lambda values: inner._run_traced(partial(body, values)),
            prevent_cse=eqn.params["prevent_cse"] is not False,
            policy=eqn.params["policy"],
        )
        return interpreter.as_part(eqn, run, remaking.inputs, eqn.outvars)

    def _scan(self, eqn: Equation, graph: Provenance) -> tuple[Equation, list[Explanation]]:
        """Remakes any large mask inside, and its stacks a layer at a time."""
        length = eqn.params["length"]
        constants, carried, stacked = interpreter.scan_operands(eqn, eqn.invars)
        stacks = [Piece(var, Cut(0, 0, length)) for var in stacked]
        masks = filter(graph.is_blown_up, filter(self._is_large, variables(constants)))
        remaking, layer = Program(graph.remaking(list(masks)), constants), Region()
        for stack in stacks:
            regions.pull(layer, stack, graph, graph.remade.__contains__)
        given = [stack for stack in stacks if stack not in layer.made]
        read = [*carried, *remaking.inputs, *(piece.var for piece in (*given, *layer.inputs))]
        inputs = list(dict.fromkeys(variables(read)))
        inner = dataclasses.replace(self, repeats=self.repeats * length, has_segments=True)

        def run(values: Values) -> Outcome:
            scope, layers = Scope(dict(zip(inputs, values))), Tiles(0, length, 1)
            whole = {piece: scope.values[piece.var] for piece in layer.inputs if not piece.cut}
            cut = {piece: piece.cut for piece in layer.inputs if piece.cut}

            def body(carry: Values, position: jax.Array, entries: Values, tiles: Values) -> Values:
                made = layer.run(whole | dict(zip(cut, tiles)), Tile(position, 1))
                own = dict(zip(given, entries))
                entries = [own[x] if x in own else jnp.squeeze(made[x], 0) for x in stacks]
                fixed = interpreter.run_segment(remaking, scope.read(remaking.inputs))
                operands = [*fixed, *carry, *entries]
                return interpreter.evaluate(eqn.params["jaxpr"], operands, self._flattening)

            def one_pass(carry: Values, scanned: Any) -> tuple[Values, Outcome]:
                results, decided = inner._run_traced(partial(body, carry, *scanned))
                return results[: len(carry)], (results[len(carry) :], decided)

            tiles = [layers.stacked(scope.values[piece.var], own) for piece, own in cut.items()]
            scanned = layers.starts, scope.read([stack.var for stack in given]), tiles
            carry, (results, decided) = interpreter.scan_like(
                eqn, one_pass, scope.read(carried), scanned
            )
            return [*carry, *results], decided

        return interpreter.as_part(eqn, run, inputs, eqn.outvars)


def _reads_a_key(eqn: Equation) -> bool:
    return any(
        jax.dtypes.issubdtype(x.aval.dtype, jax.dtypes.prng_key) for x in eqn.invars if size_of(x)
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


def _sliced_first(eqn: Equation, graph: Provenance) -> Equation:
    """For one layer of a stack, remakes that layer alone."""
    (old,), (new,) = eqn.invars, eqn.outvars
    layer, piece = Region(), Piece(new, Cut(0, 0, 1))
    if new.aval.shape[:1] == (1,) and old in graph.remade:
        regions.pull(layer, piece, graph, graph.remade.__contains__)
    if len(layer.steps) < 2:
        return eqn

    def run(values: Values) -> Outcome:
        given = zip(layer.inputs, values)
        tiles = {
            x: Tiles(0, 1, 1).stacked(value, x.cut)[0] if x.cut else value for x, value in given
        }
        return [layer.run(tiles, Tile(0, 1))[piece]], []

    return interpreter.as_part(eqn, run, [x.var for x in layer.inputs], [new])[0]
