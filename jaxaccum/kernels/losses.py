"""A language model's last layer with its loss or its log-probabilities, without all the logits."""

import functools
import operator

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxaccum.base import arguments, totals, trees
from jaxaccum.base.control import varying_as
from jaxaccum.kernels.cross_entropy import Head, Statistics, Tiling, statistics
from jaxaccum.parallel import mesh

_TOKENS_PER_CHUNK = 2048  # Each chunk makes a pass over the embedding and its gradient.


def linear_cross_entropy(
    hidden: ArrayLike,
    embedding: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    label_smoothing: chex.Numeric = 0.0,
    z_loss: chex.Numeric = 0.0,
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """The mean cross entropy of the logits `hidden @ embedding.T + bias`, which never exist whole.

    Args:
        hidden: The model's last activations, of shape `(..., width)`.
        embedding: The output embedding, of shape `(vocabulary, width)`. Transpose a Flax kernel.
        labels: Integers of shape `(...)`. One that counts and is outside the vocabulary is an
            error, or under `jit` makes the loss and the gradients NaN.
        weights: Each token's weight in the mean, such as a mask. It broadcasts to `labels`.
        bias: Added to the logits, with shape `(vocabulary,)`. One of -10,000 or less bans its
            word, which then gets no soft cap.
        ignore_index: Tokens with this label do not count, like those of weight 0.
        softcap: Makes the logits `softcap * tanh(logits / softcap)`.
        label_smoothing: The share of the target that is spread evenly, as in `optax.smooth_labels`.
        z_loss: Adds this times the squared log-sum-exp of each token's logits.
        chunk_size: The most tokens at a time, by default 2,048. On several devices, it
            bounds only the size of each one's tile.
        dtype: The type in which the products run. The default is that of `autocast`, or else that
            of `hidden`. The logits, their log-sum-exp and the sums of gradients are float32.

    Returns:
        The weighted mean over the tokens that count, or 0 if there is none.

    Raises:
        ValueError: If the shapes do not agree, or a label or a weight that can be read is bad.

    Example:
        >>> hidden, embedding = jnp.ones((2, 3, 8)), jnp.zeros((100, 8))
        >>> labels = jnp.array([[5, 7, -100], [9, -100, -100]])
        >>> round(float(jnp.exp(jaxaccum.linear_cross_entropy(hidden, embedding, labels))))
        100
    """
    head = Head(jnp.asarray(hidden), jnp.asarray(embedding), _array_or_none(bias))
    ignore_index = _checked_tokens(head, labels, weights, ignore_index)
    _check_coefficient("label_smoothing", label_smoothing, 1)
    _check_coefficient("z_loss", z_loss, np.inf)
    tiling = _checked_tiling(chunk_size, softcap, dtype)
    # Without smoothing, the sum of the logits is not needed, and may be -inf.
    smoothing = label_smoothing if trees.is_traced(label_smoothing) or label_smoothing else None
    tokens = jnp.asarray(labels), _array_or_none(weights)
    loss_fn = functools.partial(_mean_loss, tiling, ignore_index)
    return mesh.call_with_auto_axes(loss_fn, head, *tokens, smoothing, z_loss)


def linear_log_probs(
    hidden: ArrayLike,
    embedding: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Each label's log-probability under `hidden @ embedding.T + bias`, which never exists whole.

    Preference and policy losses, such as DPO and GRPO, are built from these.

    Args:
        hidden: The model's last activations, of shape `(..., width)`.
        embedding: The output embedding, of shape `(vocabulary, width)`. Transpose a Flax kernel.
        labels: Integers of shape `(...)`.
        bias: As for `linear_cross_entropy`.
        ignore_index: Tokens with this label get 0, and have no gradient.
        softcap: Makes the logits `softcap * tanh(logits / softcap)`.
        chunk_size: As for `linear_cross_entropy`.
        dtype: As for `linear_cross_entropy`.

    Returns:
        A float32 array with the shape of `labels`.

    Raises:
        ValueError: If the shapes do not agree, or a label is outside the vocabulary. Under `jit`,
            such a label makes its log-probability and the gradients NaN instead.

    Example:
        >>> hidden, embedding = jnp.ones((3, 8)), jnp.zeros((4, 8))
        >>> jnp.exp(jaxaccum.linear_log_probs(hidden, embedding, [2, 0, -100])).round(2).tolist()
        [0.25, 0.25, 1.0]
    """
    head = Head(jnp.asarray(hidden), jnp.asarray(embedding), _array_or_none(bias))
    ignore_index = _checked_tokens(head, labels, None, ignore_index)
    fn = functools.partial(_log_probs, _checked_tiling(chunk_size, softcap, dtype), ignore_index)
    by_token = jax.sharding.PartitionSpec(*jax.typeof(head.hidden).sharding.spec[:-1])
    return mesh.call_with_auto_axes(fn, head, jnp.asarray(labels), out_specs=by_token)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_probs(
    tiling: Tiling, ignore_index: int | None, head: Head, labels: jax.Array
) -> jax.Array:
    if not labels.size:
        return jnp.zeros(labels.shape, trees.widened(head.hidden))
    found, counts = _of_tokens(tiling, ignore_index, head, labels, 1)
    log_probs = jnp.where(counts == 0, 0, found.log_prob) * counts
    return log_probs.reshape(labels.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))  # This also drops gradients that nobody reads.
def _mean_loss(
    tiling: Tiling,
    ignore_index: int | None,
    head: Head,
    labels: jax.Array,
    weights: jax.Array | None,
    smoothing: chex.Numeric | None,
    z_loss: chex.Numeric,
) -> jax.Array:
    if not labels.size:
        return jnp.zeros((), trees.widened(head.hidden))
    found, weights = _of_tokens(
        tiling, ignore_index, head, labels, 1 if weights is None else weights
    )

    def losses(found: Statistics) -> jax.Array:
        loss = -found.log_prob
        if smoothing is not None:
            even = found.log_sum_exp - found.total / len(head.embedding)
            even = jnp.where((smoothing == 0) & jnp.isinf(even), 0, even)  # With a banned word.
            loss = (1 - smoothing) * loss + smoothing * even
        return loss + z_loss * jnp.square(found.log_sum_exp)

    # The loss of a token without weight is that weight's gradient, so only a NaN is taken out.
    is_harmful = (weights == 0) & ~jnp.isfinite(losses(found))
    found = jax.tree.map(lambda x: jnp.where(is_harmful, 0, x), found)
    return totals.Mean(jnp.sum(losses(found) * weights), weights.sum()).value


def _of_tokens(
    tiling: Tiling, ignore_index: int | None, head: Head, labels: jax.Array, weights: ArrayLike
) -> tuple[Statistics, jax.Array]:
    """Each token's statistics, and its weight: 0 if it is ignored, and NaN if it is not valid."""
    weights = jnp.broadcast_to(weights, labels.shape).astype(trees.widened(head.hidden)).ravel()
    # An unsigned or a small type could hold neither ignore_index nor the vocabulary's size.
    labels = labels.astype(jnp.result_type(int)).ravel()
    if ignore_index is not None:
        weights = jnp.where(labels == ignore_index, 0, weights)
    is_valid = (labels >= 0) & (labels < len(head.embedding)) & (weights >= 0)
    weights = jnp.where(is_valid | (weights == 0), weights, jnp.nan)
    head = head._replace(hidden=head.hidden.reshape(len(labels), -1))
    operands = varying_as((head, weights))((head, labels))
    return statistics(tiling.fitted_to(head.hidden), *operands), weights


def _checked_tokens(
    head: Head, labels: ArrayLike, weights: ArrayLike | None, ignore_index: int | None
) -> int | None:
    """Checks the labels and the weights, and returns `ignore_index` as a Python number."""
    _check_shapes(head, labels, weights)
    ignore_index = None if ignore_index is None else operator.index(ignore_index)
    _check_visible_values(labels, weights, ignore_index, len(head.embedding))
    return ignore_index


def _checked_tiling(
    chunk_size: int | None, softcap: float | None, dtype: DTypeLike | None
) -> Tiling:
    size = _TOKENS_PER_CHUNK if chunk_size is None else chunk_size
    return Tiling(
        chunk_size=arguments.positive_int("chunk_size", size),
        softcap=None if softcap is None else arguments.number_between("softcap", softcap, 0),
        dtype=_checked_dtype(dtype),
    )


def _array_or_none(x: ArrayLike | None) -> jax.Array | None:
    return None if x is None else jnp.asarray(x)


def _check_shapes(head: Head, labels: ArrayLike, weights: ArrayLike | None) -> None:
    for name, x in head._asdict().items():
        if x is not None and not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{name} must be floating-point, got {x.dtype}.")
    hidden, embedding, bias = head
    if embedding.ndim != 2 or embedding.shape[1:] != hidden.shape[-1:] or not embedding.size:
        raise ValueError(
            f"embedding must have shape (vocabulary, width) for hidden of shape (..., width), got "
            f"{embedding.shape} for {hidden.shape}. For a Flax layer, pass kernel.T."
        )
    if bias is not None and bias.shape != embedding.shape[:1]:
        raise ValueError(f"bias must have shape ({len(embedding)},), got {bias.shape}.")
    labels = labels if trees.is_array(labels) else np.asarray(labels)
    if not jnp.issubdtype(jnp.result_type(labels), jnp.integer):
        raise TypeError(f"labels must be integers, got {jnp.result_type(labels)}.")
    if (shape := np.shape(labels)) != hidden.shape[:-1]:
        raise ValueError(
            f"labels must have shape {hidden.shape[:-1]}, one for each token, got {shape}."
        )
    given = () if weights is None else np.shape(weights)
    if len(given) > len(shape) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1])):
        raise ValueError(f"weights of shape {given} do not broadcast to labels of shape {shape}.")


def _check_visible_values(
    labels: ArrayLike, weights: ArrayLike | None, ignore_index: int | None, vocabulary: int
) -> None:
    if weights is not None and not trees.is_visible(weights):
        return
    weights = np.asarray(1 if weights is None else weights, float)
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError("weights must be finite and not negative.")
    if not trees.is_visible(labels):
        return
    labels = np.asarray(labels, np.int64)
    outside = ((labels < 0) | (labels >= vocabulary)) & (labels != ignore_index) & (weights != 0)
    if outside.any():
        raise ValueError(
            f"labels holds {labels[outside][0]}, which is outside the vocabulary of {vocabulary} "
            f"words and is not ignore_index={ignore_index}."
        )


def _check_coefficient(name: str, value: chex.Numeric, most: float) -> None:
    arguments.real_scalar(name, value)
    if trees.is_visible(value) and not 0 <= float(value) <= most:
        raise ValueError(f"{name} must be between 0 and {most}, got {value}.")


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    if not arguments.is_dtype(dtype) or not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating-point type, got {arguments.describe(dtype)}.")
    return jnp.dtype(dtype)
