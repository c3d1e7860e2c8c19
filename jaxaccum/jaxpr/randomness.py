"""Finding the random keys in a pytree, so that each micro-batch and replica can get its own."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import chex
import jax
import jax.numpy as jnp

from jaxaccum.base import trees
from jaxaccum.base.trees import PyTree
from jaxaccum.jaxpr import primitives
from jaxaccum.jaxpr.origins import Frame, Value


class Keys(NamedTuple):
    """The keys of a pytree, and a function that puts others in their place."""

    arrays: list[jax.Array]
    rebuild: Callable[[list[jax.Array]], PyTree]

    def folded(self, index: chex.Numeric) -> list[jax.Array]:
        def fold(key: jax.Array) -> jax.Array:
            is_stack = key.ndim > (0 if trees.is_key(key) else 1)
            return jax.vmap(fold)(key) if is_stack else jax.random.fold_in(key, index)

        return [fold(key) for key in self.arrays]

    def tree_for(self, index: chex.Numeric) -> PyTree:
        """The pytree, with `index` folded into every key."""
        return self.rebuild(self.folded(index))


def find_keys(tree: PyTree, use: Callable[[PyTree], object] | None = None) -> Keys:
    """The arrays from `jax.random.key` and from `jax.random.PRNGKey`, single or stacked.

    An old-style key is just two `uint32`s. One such pair is taken for a key. A stack of pairs could
    as well be data, so it counts only if the function `use(tree)` makes random keys of it.
    """
    stacks, with_stacks = trees.pick(tree, lambda x: _is_pairs(x) and x.ndim > 1)
    used: set[int] = set()
    if stacks and use is not None:
        program = jax.make_jaxpr(lambda stacks: _traced_leaves(use(with_stacks(stacks))))(stacks)
        used = {id(stacks[index]) for index in _made_into_keys(Frame(program))}

    def is_any_key(leaf: object) -> bool:
        return trees.is_key(leaf) or (_is_pairs(leaf) and leaf.ndim == 1) or id(leaf) in used

    return Keys(*trees.pick(tree, is_any_key))


def refuse_keys(params: PyTree, mend: str) -> None:
    for path, leaf in trees.named_leaves(params, "params").items():
        if trees.is_key(leaf):
            raise ValueError(
                f"{path} is a random key, so every micro-batch would draw the same numbers. Split "
                f"it off (nnx.split(model, nnx.Param, ...)) and {mend}."
            )


def may_be_key(leaf: object) -> bool:
    return trees.is_key(leaf) or _is_pairs(leaf)


def refuse_shared_noise(
    trace: Callable[[PyTree], Frame], batch: PyTree, frame: Frame, *, own: set[int]
) -> None:
    """Raises if `frame`, which is `trace(batch)`, draws for each row from a key that never changes.

    The inputs at the positions `own` differ between micro-batches. A draw that keeps its shape with
    more rows, such as a fixed projection, is shared by the large batch's rows too.
    """

    def shared_draws(frame: Frame) -> list[Value]:
        draws = (
            Value(at, eqn.outvars[0])
            for at, eqn in frame.everything()
            if eqn.primitive.name in primitives.DRAWS
        )
        return [
            draw
            for draw in draws
            if own.isdisjoint(draw.inputs()) and not draw.made_with() & primitives.UNREPEATABLE
        ]

    if not (draws := shared_draws(frame)):
        return
    longer = jax.tree.map(lambda x: jnp.concatenate([x, x]) if jnp.ndim(x) else x, batch)
    try:
        others = shared_draws(trace(longer))
    except (TypeError, ValueError):  # It takes only this number of rows, so nothing can be told.
        return
    for draw, other in zip(draws, others):
        if len(draws) != len(others) or draw.atom.aval.shape != other.atom.aval.shape:
            line = draw.frame.users_line(draw.maker)
            raise ValueError(
                f"Random numbers for each row are drawn{f' at {line}' if line else ''} from a key "
                "that the function closes over or makes itself, so all micro-batches would get the "
                "same. Pass the key as an argument after the batch. In the Engine, give the model "
                "an argument named key."
            )


def _is_pairs(leaf: object) -> TypeGuard[jax.Array]:
    return trees.is_array(leaf) and leaf.shape[-1:] == (2,) and leaf.dtype == jnp.uint32


def _traced_leaves(tree: PyTree) -> list[jax.Array]:
    return trees.pick(tree, trees.is_traced)[0]


def _made_into_keys(frame: Frame) -> set[int]:
    """The positions of the inputs that reach a key through `uint32` values, and not as indices."""
    equations = list(frame.everything())
    selections = ((at, eqn) for at, eqn in equations if eqn.primitive.name in primitives.SELECTING)
    indices = {Value(at, x).key for at, eqn in selections for x in eqn.invars[1:]}

    def is_bits(value: Value) -> bool:
        return getattr(value.atom.aval, "dtype", None) == jnp.uint32 and value.key not in indices

    bits = (Value(at, x.invars[0]) for at, x in equations if x.primitive.name == "random_wrap")
    return {position for value in bits for position in value.inputs(is_bits)}
