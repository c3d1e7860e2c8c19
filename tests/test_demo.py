import functools

import numpy as np
import pytest

from jaxaccum.demo import __main__ as command
from jaxaccum.demo import text
from jaxaccum.demo.compare import Config, compare


@functools.cache
def small_run(precision):
    sizes = {
        "updates": 25,
        "steps": 4,
        "microbatch_size": 1,
        "width": 16,
        "layers": 1,
        "length": 24,
    }
    return compare(Config(precision=precision, **sizes))


def test_the_paragraphs_differ_in_length():
    assert len(np.unique((text.paragraphs(64) != text.PADDING).sum(1))) > 30


@pytest.mark.slow
def test_it_learns_and_only_jaxaccum_follows_the_large_batch():
    first_loss, (large, ours, multisteps) = small_run("float32")
    assert ours.loss < first_loss - 0.3
    assert ours.distance < 1e-5 and multisteps.distance > 1e-3
    assert ours.memory < large.memory


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow
def test_half_precision_ends_near_float32(precision):
    _, (large, ours, _) = small_run(precision)
    assert ours.distance > 1e-6 and ours.loss == pytest.approx(large.loss, rel=0.02)


@pytest.mark.slow
def test_the_command_line(capsys, monkeypatch):
    configs = []
    monkeypatch.setattr(command, "compare", lambda c: configs.append(c) or small_run("float32"))
    command.main(["--microbatch-size", "2", "--precision", "float16"])
    assert configs == [Config(microbatch_size=2, precision="float16")]
    assert "optax.MultiSteps" in capsys.readouterr().out
    for argv in ["--steps", "0"], ["--width", "30"]:
        with pytest.raises(SystemExit):
            command.main(argv)
        assert f"argument {argv[0]}: must be" in capsys.readouterr().err
