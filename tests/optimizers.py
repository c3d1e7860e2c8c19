"""Every kind of optimizer that the tests cover."""

import functools

import optax

ALIASES = [
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "amsgrad",
    "fromage",
    "lamb",
    "lars",
    "lion",
    "nadam",
    "nadamw",
    "novograd",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sign_sgd",
    "signum",
    "sm3",
    "yogi",
]
LABELS = {"w1": "slow", "b1": "frozen", "w2": "fast"}
OPTIMIZERS = {
    **{n: functools.partial(getattr(optax, n), 0.05) for n in ALIASES if hasattr(optax, n)},
    "noisy_sgd": lambda: optax.noisy_sgd(0.05, key=0),
    "polyak_sgd": lambda: optax.polyak_sgd(0.05),
    "lbfgs": lambda: optax.lbfgs(0.05, linesearch=None),
    "muon": lambda: optax.contrib.muon(0.05),
    "prodigy": lambda: optax.contrib.prodigy(1.0, estim_lr0=1e-2),
    "schedule_free": lambda: optax.contrib.schedule_free_adamw(0.05),
    "chain": lambda: optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.05), optax.ema(0.5)),
    "partition": lambda: optax.partition(
        {"slow": optax.sgd(0.01), "fast": optax.adam(0.1), "frozen": optax.set_to_zero()}, LABELS
    ),
    "masked": lambda: optax.masked(optax.adam(0.05), {"w1": True, "b1": False, "w2": True}),
    "inject": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.0, 4)),
}
