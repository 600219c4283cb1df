"""Implicit derivatives, against plain iteration that JAX differentiates step by step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxdp
from jaxdp import MDP
from tests.families import SOLVERS, assert_close, masked, padded, quick_jit, random_mdp
from tests.oracles import Exact

S, A = 5, 3


def inputs(S=S, seed=0):
    """Every input that has a derivative, and which actions are allowed."""
    rng = np.random.default_rng(seed)
    P, R = random_mdp(seed, S, A)
    allowed = masked(rng, R, 0.2) > -np.inf
    policy = (0.2 + rng.random((S, A))) * allowed
    policy /= policy.sum(1, keepdims=True)
    return {"P": P, "R": R, "gamma": 0.8, "temperature": 0.5, "policy": policy}, allowed


def unrolled(x, allowed, soft=False, follow=False, ends=False, steps=300):
    """v, q and the probabilities after many sweeps, with nothing normalised."""

    def sweep(v, _):
        q = x["R"] + x["gamma"] * x["P"] @ v
        if follow:
            probs = jnp.where(allowed, x["policy"], 0)
            bonus = -x["temperature"] * jnp.log(jnp.where(allowed, probs, 1)) if soft else 0
            v = (probs * (q + bonus)).sum(1)
        elif soft:
            v = x["temperature"] * jax.nn.logsumexp(q / x["temperature"], 1, where=allowed)
            probs = jax.nn.softmax(q / x["temperature"], where=allowed)
        else:
            v, probs = jnp.where(allowed, q, -jnp.inf).max(1), 0 * q
        return jnp.where(ends, 0, v), (q, probs)

    v, tables = jax.lax.scan(sweep, jnp.zeros(len(allowed)), length=steps)
    return v, tables[0][-1], tables[1][-1]


def solved(x, allowed, soft=False, follow=False, ends=None, solver=jaxdp.solve):
    mdp = MDP(x["P"], x["R"], mask=allowed, terminal=ends)
    temperature = x["temperature"] if soft else None
    if follow:
        sol = jaxdp.evaluate(
            mdp, jnp.where(allowed, x["policy"], 0), x["gamma"], temperature=temperature
        )
    else:
        sol = solver(mdp, x["gamma"], temperature=temperature)
    return sol.v, sol.q, sol.probs if soft or follow else jnp.zeros_like(sol.q)


def loss_of(function, allowed, **options):
    """A number that depends on every output, and not linearly."""
    weights = np.random.default_rng(1).normal(size=(3, *allowed.shape))
    counted = allowed & ~np.reshape(options.get("ends", False), (-1, 1))

    def loss(x):
        v, q, probs = function(x, allowed, **options)
        tables = jnp.where(counted, weights[1] * q + weights[2] * probs, 0)
        return (weights[0, :, 0] * v).sum() + (v**2).mean() / 10 + tables.sum()

    return loss


def two_orders(loss, x):
    """The gradient, and the Hessian's product with a direction that moves every input."""
    flat, unravel = ravel_pytree(x)
    direction = unravel(np.random.default_rng(2).normal(size=flat.shape).astype(flat.dtype))
    return jax.device_get(
        quick_jit(lambda x: jax.jvp(jax.grad(loss), (x,), (direction,)))(unravel(flat))
    )


@functools.cache
def reference(size, **options):
    x, allowed = inputs(size)
    with jax.enable_x64(True):
        return two_orders(loss_of(unrolled, allowed, **options), x)


@pytest.mark.parametrize(
    ("size", "soft", "follow", "dtype"),
    [
        (S, False, False, "float32"),
        (S, True, False, "float64"),
        (S, True, True, "float64"),
        (30, True, False, "float32"),
        (30, False, True, "float32"),
    ],
)
def test_first_and_second_derivatives_in_every_input(size, soft, follow, dtype):
    x, allowed = inputs(size)
    with jax.enable_x64(dtype == "float64"):
        found = two_orders(loss_of(solved, allowed, soft=soft, follow=follow), x)
    assert_close(found, reference(size, soft=soft, follow=follow), dtype, factor=10)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.slow
def test_total_reward(soft, float64):
    x, allowed = inputs()
    x, ends = x | {"gamma": 1.0}, np.arange(S) >= 3
    expected = two_orders(loss_of(unrolled, allowed, soft=soft, ends=ends, steps=2000), x)
    assert_close(
        two_orders(loss_of(solved, allowed, soft=soft, ends=ends), x), expected, "float64", 10
    )


def test_finite_horizon(precision):
    x, allowed = inputs()

    def induced(x, allowed, soft):
        mdp, temperature = MDP(x["P"], x["R"], mask=allowed), x["temperature"] if soft else None
        sol = jaxdp.backward_induction(mdp, 6, x["gamma"], temperature=temperature, keep_q=True)
        return sol.v[0], sol.q[0], sol.probs[0] * soft

    soft = precision == "float64"
    with jax.enable_x64(True):
        expected = two_orders(loss_of(unrolled, allowed, soft=soft, steps=6), x)
    assert_close(two_orders(loss_of(induced, allowed, soft=soft), x), expected, precision)


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.slow
def test_the_gain_and_the_bias(follow, float64):
    x, allowed = inputs()

    def average(x):
        policy = jnp.where(allowed, x["policy"], 0) if follow else None
        sol = jaxdp.solve_average(MDP(x["P"], x["R"], mask=allowed), policy=policy)
        return sol.gain + (sol.v**2).sum()

    def relative_sweeps(x):
        def sweep(v, _):
            q = x["R"] + x["P"] @ v
            v = (
                (q * x["policy"] * allowed).sum(1)
                if follow
                else jnp.where(allowed, q, -jnp.inf).max(1)
            )
            return v - v[0], v[0]

        v, gains = jax.lax.scan(sweep, jnp.zeros(S), length=300)
        return gains[-1] + (v**2).sum()

    def on_simplex(loss):  # elsewhere there is no gain
        def normalised(x):
            rows = {"P": x["P"], "policy": x["policy"] * allowed}
            return loss(x | {name: p / p.sum(-1, keepdims=True) for name, p in rows.items()})

        return two_orders(normalised, x)

    assert_close(on_simplex(average), on_simplex(relative_sweeps), "float64", 10)


def test_finite_differences_of_exact_values(float64):
    x, allowed = inputs()
    towards, _ = inputs(seed=1)
    towards |= {"gamma": 0.5, "temperature": 2.0}

    def between(t):
        return jax.tree.map(lambda a, b: a + t * (b - a), x, towards)

    def exact(t):
        y = between(t)
        R = np.where(allowed, y["R"], -np.inf)
        return Exact(y["P"], R, y["gamma"], temperature=y["temperature"]).optimal

    def slope(t):
        return jax.jvp(lambda t: solved(between(t), allowed, soft=True)[0], (t,), (1.0,))[1]

    h = 1e-4
    before, at, after = exact(-h), exact(0.0), exact(h)
    first, second = quick_jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    assert_close(first, (after - before).astype(float) / (2 * h), "float64", 10)
    assert_close(second, (after - 2 * at + before).astype(float) / h**2, "float64", 100)


def along(function, **options):
    """The first value, as a function of three numbers that move the inputs."""
    x, allowed = inputs()

    def value(theta):
        R = x["R"] * theta[0] + jnp.sin(theta[1] * np.arange(A))
        y = x | {"R": R, "gamma": theta[1], "temperature": theta[2]}
        return function(y, allowed, soft=True, **options)[0][0]

    return value


THETAS = np.array([[1.0, 0.8, 0.5], [2.0, 0.3, 0.1], [-1.0, 0.6, 3.0]])
ORDERS = {
    "vmap of hessian": lambda f: quick_jit(jax.vmap(jax.hessian(f))),
    "reverse over reverse of vmap": lambda f: quick_jit(
        jax.jacrev(jax.grad(lambda t: jax.vmap(f)(t).sum()))
    ),
    "reverse over forward of jit": lambda f: (
        lambda t: quick_jit(jax.jacrev(jax.jacfwd(jax.jit(f))))(t[0])
    ),
    "jacfwd of vmap of jit": lambda f: jax.jacfwd(jax.vmap(jax.jit(f))),
    "grad of scan": lambda f: jax.grad(lambda t: jax.lax.map(jax.checkpoint(f), t).sum()),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.slow
def test_transformations_compose_in_any_order(order):
    assert_close(
        ORDERS[order](along(solved))(THETAS), ORDERS[order](along(unrolled))(THETAS), factor=10
    )


def test_a_second_derivative_through_scan_is_right_or_an_error():
    def second(function):
        return quick_jit(jax.jacrev(jax.grad(lambda t: jax.lax.map(along(function), t).sum())))

    if jax.__version_info__ < (0, 12):  # it would drop the rule, and give a wrong number
        with pytest.raises(NotImplementedError, match="nextafter"):
            second(solved)(THETAS)
    else:
        assert_close(second(solved)(THETAS), second(unrolled)(THETAS), factor=10)


@pytest.mark.parametrize("solver", ["value_iteration", "policy_iteration", "truncated"])
@pytest.mark.slow
def test_every_solver_has_the_same_derivative(solver):
    x, allowed = inputs()
    found = quick_jit(jax.grad(loss_of(solved, allowed, solver=SOLVERS[solver])))(x)
    assert_close(found, reference(S, soft=False, follow=False)[0], factor=30)


@jax.jit
def soft_slopes(P, R, gamma, temperature):
    def outputs(R, temperature):
        sol = jaxdp.solve(MDP(P, R), gamma, temperature=temperature)
        return sol.v[0], sol.probs, jnp.where(-jnp.inf < R, sol.log_probs, 0)

    return outputs(R, temperature), jax.jacrev(outputs, (0, 1))(R, temperature)


@pytest.mark.slow
def test_a_forbidden_action_does_not_poison_gradients(precision):
    (v, *_), ((in_R, in_t), *_) = soft_slopes(
        *padded(np.ones((1, 3, 1)), [[1, 0, -np.inf]]), 0.9, 1.0
    )
    np.testing.assert_allclose(
        [v, *in_R[0], in_t], [13.132617, 7.310586, 2.689414, 0, 5.822031], 1e-4
    )


@pytest.mark.parametrize("temperature", [1e-6, 1e-3, 1.0, 1e3, 1e6])
def test_extreme_temperatures(temperature, precision):
    P, R = random_mdp()
    R = masked(np.random.default_rng(0), R)
    outputs, slopes = soft_slopes(P, R, 0.9, temperature)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((outputs, slopes)))
    truth = Exact(P, R, 0.9, temperature=temperature)
    probs = truth.probs().astype(float)
    visits = np.linalg.inv(np.eye(6) - 0.9 * np.einsum("sa,sat->st", probs, P))[0, :, None] * probs
    assert_close(slopes[0][0], visits, precision, factor=10)
    entropy = -(visits * np.log(np.where(probs > 0, probs, 1))).sum()
    np.testing.assert_allclose(slopes[0][1], entropy, rtol=1e-3, atol=1e-4)


def test_choice_probabilities_have_accurate_slopes_near_gamma_one_in_float32():
    P, R = random_mdp()
    found = soft_slopes(P, R + 10, 0.9999, 1.0)[1][2][0]
    direction, h = np.random.default_rng(0).normal(size=R.shape), 1e-6
    ends = [Exact(P, R + 10 + t * direction, 0.9999, temperature=1.0).probs() for t in (-h, h)]
    expected = np.log((ends[1] / ends[0]).astype(float)) / (2 * h)
    assert_close(np.tensordot(found, direction), expected, factor=10)


def test_failed_members_give_nan_and_spoil_nothing_else():
    P, R = random_mdp()
    bonus, gamma, cap = np.zeros((6, 6, 3)), np.full(6, 0.8), np.full(6, 100)
    temperature = np.full(6, 0.5)
    bonus[1, 2, 1], gamma[2], cap[3], temperature[4], gamma[5] = np.nan, 1.5, 0, -1, 1

    def value(cap, shared, bonus, gamma, temperature):
        mdp = MDP(shared["P"], shared["R"] + bonus)
        return jaxdp.solve(mdp, gamma, max_iterations=cap, temperature=temperature).v[0]

    @quick_jit
    def slopes(shared):
        batch = functools.partial(jax.vmap(value, (0, None, 0, 0, 0)), cap)
        values, pullback = jax.vjp(batch, shared, bonus, gamma, temperature)
        return pullback(jnp.ones_like(values))[1:], pullback(1.0 * jnp.isfinite(values))[0]

    own, of_survivors = slopes({"P": P, "R": R})
    x = {"P": P, "R": R, "gamma": 0.8, "temperature": 0.5}
    expected = jax.grad(lambda x: unrolled(x, R > -1, soft=True)[0][0])(x)
    for slope, name in zip(own, ("R", "gamma", "temperature"), strict=True):
        assert_close(slope[0], expected[name], factor=10)
        assert np.isnan(slope[1:]).reshape(5, -1).any(1).all(), name
    assert_close(of_survivors, {"P": expected["P"], "R": expected["R"]}, factor=10)


def test_a_gradient_in_the_rewards_forms_none_in_the_transitions_and_stores_no_iterate():
    P, R = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(24, 500, 24), (24, 500)])

    def value(R, P):
        return jaxdp.value_iteration(MDP(P, R), 0.9999, max_iterations=10**6).v[0]

    memory = quick_jit(jax.grad(value)).lower(R, P).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * P.size / 2
