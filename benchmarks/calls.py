"""The public functions as data, and each one as a plain call or under `jit`, `vmap` or `grad`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from benchmarks import truth
from benchmarks.harness import Case, Job, blocking
from benchmarks.models import some_policy, some_values
from benchmarks.plain import TEMPERATURE

COPIES = 4  # under vmap


class Given(NamedTuple):
    """The arguments other than the model."""

    gamma: Any
    policy: Any
    v: Any
    start: Any
    key: Any
    tol: Any


class Call(NamedTuple):
    """`run(mdp, given)` is timed, and `read(result, given)` is compared with `truth`."""

    run: Callable
    truth: Callable
    read: Callable = lambda solution, given: solution.v
    slope_in: str | None = "R"  # the array that `grad` takes
    tol: float = 1e-6


def _solver(function, truth=truth.optimal, **options):
    return Call(lambda m, x: function(m, x.gamma, tol=x.tol, **options), truth)


def _evaluator(function):
    return Call(lambda m, x: function(m, x.policy, x.gamma, tol=x.tol), truth.policy_values)


def _builder(build):
    def read(mdp, x):
        return jaxdp.q_values(mdp, x.v, x.gamma)

    return Call(lambda m, x: build(m.P, m.R), truth.q_values, read)


def _from_function(P, R):
    S, A = R.shape
    return jaxdp.from_function(lambda s, a, e: (e, R[s, a]), S, A, np.arange(S), lambda *sa: P[sa])


def _itself(result, given):
    return result


SOFT = {"temperature": TEMPERATURE}
CALLS = {
    "solve": _solver(jaxdp.solve),
    "soft solve": _solver(jaxdp.solve, partial(truth.optimal, **SOFT), **SOFT),
    "value_iteration": _solver(jaxdp.value_iteration),
    "policy_iteration": _solver(jaxdp.policy_iteration),
    # QuantEcon's default is 20 sweeps after the backup.
    "truncated_policy_iteration": _solver(jaxdp.truncated_policy_iteration, sweeps=21),
    "evaluate": _evaluator(jaxdp.evaluate),
    "policy_evaluation": _evaluator(jaxdp.policy_evaluation),
    "backward_induction": Call(
        lambda m, x: jaxdp.backward_induction(m, truth.HORIZON, x.gamma), truth.finite
    ),
    "solve_average": Call(
        lambda m, x: jaxdp.solve_average(m, tol=x.tol), truth.gain, lambda s, x: s.gain
    ),
    "occupancy": Call(
        lambda m, x: jaxdp.occupancy(m, x.policy, x.gamma, x.start),
        truth.visits,
        lambda visits, x: visits.sum(-1),
        "P",
    ),
    "stationary": Call(lambda m, x: jaxdp.stationary(m, x.policy), truth.stationary, _itself, "P"),
    "simulate": Call(
        lambda m, x: jaxdp.simulate(x.key, m, x.policy, 0, truth.STEPS),
        truth.mean_reward,
        lambda path, x: path.rewards.mean(),
        None,
        0.01,  # some ten standard errors, for rewards from 0 to 1 and a chain that mixes quickly
    ),
    "q_values": Call(lambda m, x: jaxdp.q_values(m, x.v, x.gamma), truth.q_values, _itself),
    "bellman": Call(lambda m, x: jaxdp.bellman(m, x.v, x.gamma), truth.backup, _itself),
    "greedy": Call(lambda m, x: jaxdp.greedy(m.R), lambda m, *_: m.R.argmax(-1), _itself, None),
    "MDP": _builder(jaxdp.MDP),
    "Sparse": _builder(lambda P, R: jaxdp.MDP(jaxdp.Sparse(np.indices(P.shape)[2], P), R)),
    "from_arrays": _builder(lambda P, R: jaxdp.from_arrays(P.swapaxes(0, 1), R, "ass")),
    "from_function": _builder(_from_function),
}


def case(name, call, build, mode="plain", **options):
    """The case of one of `CALLS`; `vmap` and `grad` are jitted, and `grad` needs a dense model."""
    call = CALLS[call]
    reference = {"vmap": _truth_of_copies, "grad": _truth_of_slope}.get(mode)
    reference = partial(reference, call) if reference else call.truth
    tol = 1e-4 if mode == "grad" else call.tol
    return Case(name, build, partial(_prepare, call, mode), reference, tol=tol, **options)


def _prepare(call, mode, model, tol):
    mdp, S = jax.block_until_ready(model.mdp()), len(model.R)
    policy = jnp.asarray(some_policy(model), jnp.int32)
    arrays = policy, jnp.asarray(some_values(model)), jnp.full(S, 1 / S), jax.random.key(0)
    given = Given(float(model.gamma), *arrays, tol and min(tol, call.tol))
    run, read = call.run, lambda result: call.read(result, given)
    if mode == "vmap":
        mdp, run, read = jaxdp.stack([mdp] * COPIES), jax.vmap(run, (0, None)), jax.vmap(read)
    if mode == "grad":

        def loss(array, mdp, given):
            result = call.run(mdp.replace(**{call.slope_in: array}), given)
            return _summary(call.read(result, given))

        def run(mdp, given):
            return jax.grad(loss)(getattr(mdp, call.slope_in), mdp, given)

        read = partial(np.vdot, _direction(call, model))
    return Job(blocking(run if mode == "plain" else jax.jit(run), mdp, given), read)


def _summary(answer):
    return (answer * np.linspace(1, 2, answer.size).reshape(answer.shape)).mean()


def _direction(call, model):
    """A change of the array that `grad` takes; for P, one that keeps the rows' sums."""
    if call.slope_in == "R":
        return np.random.default_rng(0).random(model.R.shape)
    tilted = model.P * np.arange(len(model.P))
    return tilted - model.P * tilted.sum(-1, keepdims=True)


def _truth_of_copies(call, model, guess, tol):
    return np.stack([call.truth(model, guess[0], tol)] * COPIES)


def _truth_of_slope(call, model, guess, tol, step=1e-6):
    """A central difference of the reference."""

    def at(distance):
        array = getattr(model, call.slope_in) + distance * _direction(call, model)
        moved = model._replace(**{call.slope_in: array})
        return _summary(np.asarray(call.truth(moved, np.zeros(len(model.R)), 1e-12)))

    return (at(step) - at(-step)) / (2 * step)
