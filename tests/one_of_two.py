"""One of two real processes. Each checks its results against its own single-device large batch."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks import processes

jax.config.update("jax_num_cpu_devices", 2)
# The processes' devices take turns, as on a TPU slice.
mesh = jax.sharding.Mesh(processes.join().devices[[0, 2, 1, 3]], ("data",))

from helpers import (  # noqa: E402 - after join, since importing may start JAX's backend
    assert_close,
    assert_identical,
    count_tokens,
    large_batch,
    mlp_params,
    split,
    token_batch,
    token_loss,
)
from runs import token_engine  # noqa: E402

import jaxaccum  # noqa: E402

batch, optimizer = token_batch(24, empty=[0, 1]), optax.sgd(0.1, momentum=0.9)
own_rows = lambda batch: split(batch, len(batch["x"]) // 2)[jax.process_index()]

grad_fn = jaxaccum.value_and_grad(token_loss, microbatch_size=4, weight_fn=count_tokens, mesh=mesh)
rows = jax.make_array_from_process_local_data(
    NamedSharding(mesh, PartitionSpec("data")), own_rows(batch)
)
result = jax.jit(grad_fn)(jax.device_get(mlp_params()), rows)
assert_close(result, jax.value_and_grad(token_loss)(mlp_params(), batch))

tx = jaxaccum.GradientAccumulation(optimizer, 3, loss_scale=8, mesh=mesh, shard_optimizer=True)
engine = token_engine(tx)
loader = [own_rows(piece) for piece in split(batch, 4)]
options = {"eval_loader": loader, "checkpoint_dir": sys.argv[1], "progress": False}
engine.fit(engine.init(mlp_params()), loader, updates=1, **options)
unbroken, history = engine.fit(engine.init(mlp_params()), loader, **options)
assert_close(unbroken.params, large_batch(optimizer, mlp_params(), split(batch, 12)))
assert_close(history["eval_loss"][-1], token_loss(jax.device_get(unbroken.params), batch))

state, _ = engine.fit(engine.init(mlp_params()), loader[:4], remainder="carry", progress=False)
jaxaccum.save_checkpoint(sys.argv[1], state)
state = jaxaccum.restore_checkpoint(sys.argv[1], engine.init(mlp_params()))
state, _ = engine.fit(state, loader[4:], progress=False)
assert_identical(state.params, unbroken.params)
assert optax.tree.get(state, "trace")["b1"].addressable_shards[0].data.shape == (2,)

# Rows that the devices cannot share: three in each process, and then four and one.
plain = jaxaccum.Engine(
    jnp.multiply, jaxaccum.GradientAccumulation(optimizer, 1, mesh=mesh), jnp.mean
)
for rows, expected in ((3, 3), 2), ((4, 1), 0.8):
    own = np.full(rows[jax.process_index()], 4.0 * jax.process_index()), None
    result = plain.evaluate(plain.init(1.0), [own])
    assert_close((result["loss"], result["weight"]), (expected, sum(rows)))
print(f"{jax.process_count()} processes agree")
