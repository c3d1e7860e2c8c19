import contextlib
import warnings

import numpy as np
import optax
import pytest
from helpers import assert_close, large_batch, mlp_params, predict, split, token_batch, token_loss
from runs import masked_error, token_engine

import jaxaccum
from jaxaccum import GradientAccumulation, Padding

SGD, BATCH = optax.sgd(0.1), token_batch(15)
FILL = {"x": 0, "y": 0, "mask": 0}
# Each batch is cut to its longest row, as a collator leaves it.
DATA = [{k: x[:, : int(b["mask"].sum(1).max())] for k, x in b.items()} for b in split(BATCH, 2)]


def run(**options):
    traced = set()
    model = lambda params, x: traced.add(x.shape[:2]) or predict(params, x)
    engine = token_engine(GradientAccumulation(SGD, 8), model, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state, history = engine.fit(
            engine.init(mlp_params()), DATA, eval_loader=DATA, progress=False
        )
    assert_close(state.params, large_batch(SGD, mlp_params(), [BATCH]))
    assert_close(history["eval_loss"], [token_loss(state.params, BATCH)])
    return traced, sum("Padding" in str(warning.message) for warning in caught)


@pytest.mark.slow
def test_many_shapes_draw_one_warning():
    shapes, warned = run()
    assert len(shapes) > 3 and warned == 1


@pytest.mark.slow
def test_padding_leaves_few_shapes_and_the_same_update():
    shapes, warned = run(padding=Padding(FILL, lengths=[8, 4], rows=2))
    assert shapes == {(2, 4), (2, 8)} and not warned


def test_arrays_that_are_not_named_keep_their_length_and_repeat_a_row():
    batch = (np.array([[1, 2]]), {"ids": [[7]], "label": [3]})
    features, rest = Padding({"1/ids": -1, "1/label": -100}, lengths=[3], rows=2)(batch)
    assert features.tolist() == [[1, 2]] * 2 and rest["label"].tolist() == [3, -100]
    assert rest["ids"].tolist() == [[7, -1, -1], [-1, -1, -1]]


@pytest.mark.parametrize(
    ("fill", "options", "message"),
    [
        ({**FILL, "mask": 1}, {"lengths": [8]}, "changed a batch's weight"),
        ({"x": 0}, {"rows": 4}, "changed a batch's weight"),
        ({"labels": -100}, {"rows": 2}, "fill names 'labels'"),
        (FILL, {"lengths": [1]}, "greatest of lengths"),
        (FILL, {"rows": 1}, "more than rows=1"),
        (FILL, {}, "needs lengths, rows or both"),
        (0, {"rows": 2}, "fill must"),
    ],
)
def test_padding_that_cannot_be_right(fill, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine = token_engine(SGD, padding=Padding(fill, **options))
        engine.train_step(engine.init(mlp_params()), DATA[0])


@pytest.mark.parametrize(
    ("criterion", "fill", "message"),
    [
        (masked_error, FILL, None),
        (masked_error, {**FILL, "mask": 1}, "changed a batch's weight"),
        (lambda y, *_: y.mean(), FILL, "divides by no count.*weight_fn"),
    ],
)
@pytest.mark.sweep
def test_without_a_weight_fn_the_losss_own_count_checks_it(criterion, fill, message):
    options = {
        "batch_fn": lambda b: (b["x"], (b["y"], b["mask"])),
        "padding": Padding(fill, lengths=[8], rows=2),
    }
    engine = jaxaccum.Engine(predict, GradientAccumulation(SGD, 8), criterion, **options)
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        state, _ = engine.fit(engine.init(mlp_params()), DATA, progress=False)
        assert_close(state.params, large_batch(SGD, mlp_params(), [BATCH]))
