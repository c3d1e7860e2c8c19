"""One of two real processes. Each checks its results against its own single-device large batch."""

import sys

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks import processes

mesh = processes.join()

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

engine = token_engine(jaxaccum.GradientAccumulation(optimizer, 3, loss_scale=8, mesh=mesh))
loader = [own_rows(piece) for piece in split(batch, 4)]
options = {"eval_loader": loader, "checkpoint_dir": sys.argv[1], "progress": False}
unbroken, history = engine.fit(engine.init(mlp_params()), loader, **options)
assert_close(unbroken.params, large_batch(optimizer, mlp_params(), split(batch, 12)))
assert_close(history["eval_loss"][-1], token_loss(jax.device_get(unbroken.params), batch))

state, _ = engine.fit(engine.init(mlp_params()), loader[:4], remainder="carry", progress=False)
jaxaccum.save_checkpoint(sys.argv[1], state)
state = jaxaccum.restore_checkpoint(sys.argv[1], engine.init(mlp_params()))
state, _ = engine.fit(state, loader[4:], progress=False)
assert_identical(state.params, unbroken.params)
print(f"{jax.process_count()} processes agree")
