"""From the Hub's format and back, for a tiny Qwen3, with PyTorch as the reference."""

import itertools
import os
import signal
import subprocess
import sys

import chat_job
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from chat_job import PAIRS, run_to_the_end, small_job
from helpers import assert_close, assert_identical, optional, relative_error

import jaxaccum

pytestmark = [pytest.mark.slow, pytest.mark.library]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    optional("keras_hub")
    torch, transformers = optional("torch"), optional("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "vocab_size": 99}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**sizes, **layers, initializer_range=0.1)
    )
    folder = tmp_path_factory.mktemp("hub")
    model.bfloat16().save_pretrained(folder, max_shard_size="60KB")
    return folder


def in_pytorch(folder):
    return optional("transformers").AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def test_four_bits_are_nf4(hub, tmp_path):
    job = small_job(hub, "lora-4bit", tmp_path)
    # As in appendix E of the QLoRA paper, arXiv 2305.14314.
    levels = job["LEVELS"]
    assert_close(levels[[0, 1, 7, 8, 14, 15]], np.array([-1, -0.69619, 0, 0.07958, 0.72296, 1]))
    matrix = jax.random.normal(jax.random.key(0), (3, 128), jnp.bfloat16).at[0, :64].set(0)
    blocks = np.float64(matrix).reshape(-1, 64, 1)
    choices = np.abs(blocks).max(1, keepdims=True) * levels
    nearest = np.take_along_axis(choices[:, 0], np.abs(blocks - choices).argmin(-1), 1)
    codes, scales = job["packed"](matrix)
    assert_close(job["unpacked"](codes, scales), nearest.reshape(matrix.shape))
    assert 8 * (codes.nbytes + scales.nbytes) / matrix.size == 4.25


def test_packed_rows_give_pytorchs_gradient_of_the_separate_answers(hub, tmp_path):
    job, torch, model = small_job(hub, "full", tmp_path), optional("torch"), in_pytorch(hub)
    for question, answer in PAIRS:
        labels = torch.tensor([[-100] * len(question) + answer])
        (model(torch.tensor([question + answer]), labels=labels).loss * len(answer)).backward()
    rows = job["in_rows"](PAIRS)
    assert len(rows) < len(PAIRS) / 2
    lean = jaxaccum.recompute(job["plain_loss"], tile_bytes=2**13)
    grads = jax.jit(jax.grad(lean))(job["pretrained"](jnp.float32), {}, rows)
    for name, weight in model.named_parameters():
        name, parts = name.removesuffix(".weight"), name.split(".")
        own = grads[".".join(parts[3:-1])][int(parts[2])] if "layers" in parts else grads[name]
        assert relative_error(own * rows[..., 2].sum(), weight.grad.numpy()) < 1e-4


@pytest.mark.parametrize("way", ["full", "lora-4bit"])
def test_a_stopped_run_ends_bit_for_bit_in_a_new_process(way, hub, tmp_path):
    job = small_job(hub, way, tmp_path / "unbroken")
    trained, losses = run_to_the_end(job)
    like = trained, job["tx"].init(trained)
    expected = jaxaccum.restore_checkpoint(tmp_path / "unbroken" / "run", like)
    step, calls = job["train_step"], itertools.count(1)

    def stopped_in_the_fourth(*args):
        results = step(*args)  # The weights have been given away, and the new ones have no name.
        if next(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return results

    job.update(FOLDER=tmp_path, train_step=stopped_in_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        run_to_the_end(job)
    assert jaxaccum.restore_checkpoint(tmp_path / "run", like)[1].micro_step == 1
    command = [sys.executable, chat_job.__file__, hub, way, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert_identical(jaxaccum.restore_checkpoint(tmp_path / "run", like), expected)
    assert jaxaccum.read_metadata(tmp_path / "run")[1] == losses


@pytest.mark.parametrize("way", ["full", "lora", "lora-4bit"])
def test_pytorch_gives_the_logits_of_what_is_exported(way, hub, tmp_path):
    job, torch = small_job(hub, way, tmp_path), optional("torch")
    base, start, tokens = job["frozen_base"](), job["untrained"](), np.arange(20)[None]
    noise = optax.tree.random_like(jax.random.key(0), start)
    trained = optax.tree.add_scale(start, 0.02, noise)

    def assert_agrees(model, base):
        own = jax.jit(lambda x: job["logits_of"](job["merged"](x, base), tokens, 0 * tokens))
        found = model(torch.tensor(tokens)).logits.detach().numpy()
        assert relative_error(found, own(trained)) < 3e-3 < 0.1 < relative_error(found, own(start))

    job["export_merged"](trained, base, tmp_path / "merged")
    assert_agrees(in_pytorch(tmp_path / "merged"), base)
    if way != "full":
        job["export_adapter"](trained, tmp_path / "adapter")
        adapted = optional("peft").PeftModel.from_pretrained(in_pytorch(hub), tmp_path / "adapter")
        assert_agrees(adapted, job["pretrained"](jnp.bfloat16))


def test_the_step_for_a_t4_follows_the_one_in_float32(hub, tmp_path):
    def gradient(half):
        job = small_job(hub, "lora-4bit", tmp_path, half)
        trained, rows = job["untrained"](), job["in_rows"](PAIRS)[:1]
        _, state, _ = job["train_step"](
            trained, job["tx"].init(trained), job["frozen_base"](), rows
        )
        return optax.tree.scale(1 / jaxaccum.scale_loss(1.0, state), state.buffer)

    assert 1e-4 < relative_error(gradient(jnp.float16), gradient(None)) < 3e-2
