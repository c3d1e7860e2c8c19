"""Adding the gradient of one micro-batch to a sum, in place where JAX can."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccum.core import compat, trees
from jaxaccum.core.buffer import accumulate_buffer


def add_gradient(
    sums: list[jax.Array],
    fn: Callable[[list[jax.Array]], tuple[jax.Array, Any]],
    params: list[jax.Array],
    share: Any,
) -> tuple[list[jax.Array], jax.Array, Any]:
    """Returns `sums + share * gradient`, and the loss and outputs of `fn(params)`."""

    # Differentiating wide copies makes the gradients as wide as the sums.
    def of_wide(wide: list[jax.Array]) -> tuple[jax.Array, Any]:
        return fn([x.astype(param.dtype) for x, param in zip(wide, params)])

    wide = [x.astype(total.dtype) for x, total in zip(params, sums)]
    loss, pullback, outputs = jax.vjp(of_wide, wide, has_aux=True)
    cotangent = compat.vary(jnp.asarray(share, loss.dtype), compat.varying_axes(loss))

    if not _can_add_in_place(loss, share):
        (grads,) = pullback(cotangent)
        return accumulate_buffer(sums, grads, jnp.where(share == 0, 0.0, 1.0)), loss, outputs

    def backward(sums: list[jax.Array]) -> list[jax.Array]:
        # The select does nothing, and XLA removes it. It makes vmap batch the sums whenever it
        # batches the loss, which it cannot do later for a reference.
        refs = [jax.new_ref(jnp.where(loss < 0, total, total)) for total in sums]
        pullback.with_refs(refs)(cotangent)
        return [ref[...] for ref in refs]

    # In place, 0 * NaN from pure padding would stay in the sums, so such rows are passed over.
    return trees.branch(share != 0, backward, lambda sums: sums, sums), loss, outputs


def _can_add_in_place(loss: jax.Array, share: Any) -> bool:
    # Under shard_map or pmap, a backward pass that only some devices skip could deadlock.
    per_device = bool(jax.sharding.get_abstract_mesh().manual_axes)
    unsafe = compat.varying_axes(loss) or (per_device and trees.is_traced(share))
    return compat.HAS_VJP_REFS and not unsafe
