"""Shocks and lotteries, discounts that vary, and logs, each against its own target."""

from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxdp
from benchmarks import families, peers, plain
from benchmarks.harness import Case, Job, Peer, blocking
from benchmarks.suites.targets import SOLVE, TIMES, case

SPREAD = 0.5  # 1 - discount, or the duration, varies by this share either way


def tables(model, kind):
    """The model's options, gamma, and each step's whole discount."""
    shape = model.R.shape if kind != "discount by state" else model.R.shape[:1]
    scale = np.random.default_rng(0).uniform(1 - SPREAD, 1 + SPREAD, shape)
    if kind == "duration by pair":
        return {"duration": scale}, model.gamma, model.gamma**scale
    discount = 1 - (1 - model.gamma) * scale
    return {"discount": discount}, 1.0, discount.reshape(len(discount), -1)


def varying(name, build, kind):
    def prepare(model, tol):
        options, gamma, _ = tables(model, kind)
        mdp = jax.block_until_ready(model.mdp().replace(**options))
        return Job(blocking(jaxdp.solve, mdp, gamma, tol=tol), lambda solution: solution.v)

    def right(model, guess, tol):
        discount = tables(model, kind)[2]

        def sweep(model, discount, state):
            v = (model.R + discount * model.expect(state[0])).max(1)
            return v, abs(v - state[0]).max() / (1 - discount.max())

        def iterate(*arrays):
            first = jnp.asarray(guess), jnp.inf
            return lax.while_loop(lambda s: s[1] > tol, partial(sweep, *arrays), first)[0]

        return jax.jit(iterate)(plain.on_device(model), discount)

    constant = case("one gamma", build, *SOLVE)
    return case(f"{kind}, {name}", build, prepare, right, target=1.5, cost=TIMES, baseline=constant)


def log(rng, size, *, S, A, K):
    """Ten million steps, of which each goes to one of the next K states."""
    steps = families.scaled(10**7, size)
    here = rng.integers(S, size=steps)
    return (
        here,
        rng.integers(A, size=steps),
        rng.random(steps),
        (here + rng.integers(K, size=steps)) % S,
    )


def estimating(name, **sizes):
    """Both sides count each outcome and average its reward. The answer is each pair's mean."""

    def prepare(steps, tol):
        return Job(blocking(jaxdp.from_samples, *steps), lambda mdp: mdp.R.ravel())

    def by_pandas(steps, tol):
        frame = import_module("pandas").DataFrame(dict(zip("sarn", steps, strict=True)))

        def means(table):
            totals = table.assign(total=table["size"] * table["mean"]).groupby(["s", "a"]).sum()
            return totals["total"] / totals["size"]

        return Job(lambda: frame.groupby(["s", "a", "n"]).r.agg(["size", "mean"]), means)

    def right(steps, guess, tol):
        pairs = steps[0] * sizes["A"] + steps[1]
        return np.bincount(pairs, steps[2]) / np.bincount(pairs)

    rival = Peer("pandas groupby", by_pandas, "pandas")
    build = partial(log, **sizes)
    return Case(f"from_samples, {name}", build, prepare, right, [rival], 3, TIMES, needs="pandas")


def cases(options):
    by_hand = [peers.PLAIN_VI]
    large = partial(families.household, levels=400, Z=10)
    sparse = partial(families.garnet, S=50_000)
    models = {"household": families.household, "garnet": sparse, "savings": families.savings}
    kinds = "discount by state", "discount by pair", "duration by pair"
    return [
        case("household, 5,000 states", families.household, *SOLVE, by_hand, 2),
        case("household, 40,000 states", large, *SOLVE, by_hand, 2),
        *(varying(name, build, kind) for name, build in models.items() for kind in kinds),
        estimating("100 states", S=100, A=4, K=100),
        estimating("10,000 states", S=10_000, A=4, K=10),
        estimating("200,000 states", S=200_000, A=2, K=50),
    ]
