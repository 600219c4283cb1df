"""The peers. Models are put in each one's own form, and code is compiled, before the clock starts."""

import functools
import itertools
from functools import partial

import jax
import numpy as np
import scipy.sparse

from benchmarks import families, plain, truth
from benchmarks.harness import Job, Peer, Skip, blocking
from benchmarks.models import Dense, joined, members

ENDLESS = 10**9  # iterations: only the tolerance, or the time limit, stops a peer
MOST_LISTED = 20_000_000  # mdpsolver takes Python lists, at some 70 bytes an entry
MOST_DENSIFIED = 5000  # states; pymdptoolbox's policy iteration makes a dense matrix


def each(model, build, solve, read=lambda problem, result: result, **options):
    """A job that solves the members of a batch one by one."""
    problems = [build(member) for member in members(model)]
    return Job(
        lambda: [solve(problem) for problem in problems],
        lambda results: joined(model, list(map(read, problems, results))),
        **options,
    )


def discrete_dp(model):
    from quantecon.markov import DiscreteDP

    if isinstance(model, Dense):
        return DiscreteDP(model.R, model.P, model.gamma)
    allowed = np.isfinite(model.R)
    rows = scipy.sparse.csr_matrix(model.rows())[allowed.ravel()]
    return DiscreteDP(model.R[allowed], rows, model.gamma, *allowed.nonzero())


@functools.cache
def _compile_quantecon():
    for build in (families.stock, families.garnet):
        discrete_dp(build(np.random.default_rng(0), 0)).solve()


def quantecon(name, prepare):
    return Peer(f"QuantEcon {name}".strip(), prepare, "quantecon", _compile_quantecon)


def _quantecon_solve(method, model, tol):
    # Its values are within half of epsilon.
    return each(model, discrete_dp, lambda ddp: ddp.solve(method, None, 2 * tol, ENDLESS).v)


def _mdpsolver_model(model):
    import mdpsolver

    allowed = np.isfinite(model.R)
    rows = model.rows()[allowed.ravel()]
    firsts = np.r_[0, allowed.sum(1).cumsum()]

    def cut(items, starts):
        return [items[i:j] for i, j in itertools.pairwise(starts.tolist())]

    solver = mdpsolver.model()
    solver.mdp(
        discount=model.gamma,
        rewards=cut(model.R[allowed].tolist(), firsts),
        tranMatProbs=cut(cut(rows.data.tolist(), rows.indptr), firsts),
        tranMatColumns=cut(cut(rows.indices.tolist(), rows.indptr), firsts),
    )
    return solver


def _mdpsolver_solve(algorithm, model, tol, **options):
    entries = np.count_nonzero(model[0]) if isinstance(model, Dense) else model[0].size
    entries = model.R.size * len(model.shock) if hasattr(model, "shock") else entries
    if entries * np.size(model.gamma) > MOST_LISTED:
        raise Skip("too large for Python lists")
    options["parallel"] = entries > 10_000 * len(members(model))  # threads slow small models
    return each(
        model,
        _mdpsolver_model,
        lambda solver: solver.solve(algorithm, tol, **options),
        lambda solver, _: solver.getValueVector(),
        single_use=True,
    )


def _toolbox_arrays(model):
    import mdptoolbox.util

    mdptoolbox.util.check = lambda P, R: None  # it densifies, and refuses rows off by rounding
    if isinstance(model, Dense):
        return np.ascontiguousarray(model.P.swapaxes(0, 1)), model.R
    rows, A = scipy.sparse.csr_matrix(model.rows()), model.R.shape[1]
    return [rows[action::A] for action in range(A)], model.R


def _toolbox_solve(model, tol):
    from mdptoolbox.mdp import PolicyIteration

    if model.R.shape[-2] > MOST_DENSIFIED:
        raise Skip("too large for dense matrices")
    shared = _toolbox_arrays(model) if model.R.ndim == 2 else None

    def build(member):
        return PolicyIteration(*(shared or _toolbox_arrays(member)), member.gamma)

    return each(model, build, PolicyIteration.run, lambda solver, _: solver.V, single_use=True)


def in_jax(solver, model, read=lambda result: result):
    """A job for `solver(model, v)`, from zero."""
    arguments = plain.on_device(model), plain.zeros(model)
    compiled = plain.over_batch(solver, model).lower(*arguments).compile()
    return Job(blocking(compiled, *arguments), read)


def _plain_policy_iteration(model, tol):
    if not isinstance(model, Dense):
        raise Skip("dense models only")
    return in_jax(partial(plain.policy_iteration, tol=tol), model)


def _optimistix(method, model, tol):
    import optimistix

    def backup(v, model):
        return plain.TEMPERATURE * jax.nn.logsumexp(plain.q_values(model, v) / plain.TEMPERATURE, 1)

    # Both stop on the step. Newton's is about the error; a sweep's is (1 - gamma) times that.
    step = tol if method == "Newton" else tol * (1 - model.gamma)
    solver = getattr(optimistix, method)(rtol=0, atol=step)

    def differentiate(model, start):
        def mean_value(R):
            v = optimistix.fixed_point(
                backup, solver, start, model._replace(R=R), max_steps=ENDLESS
            )
            return v.value.mean(), v.value

        return jax.grad(mean_value, has_aux=True)(model.R)[::-1]

    return in_jax(differentiate, model, partial(truth.with_gradient, model))


METHODS = ("mpi", "pi", "vi")  # modified policy iteration, policy iteration, value iteration
QUANTECON = {m: quantecon(m.upper(), partial(_quantecon_solve, m)) for m in METHODS}
MDPSOLVER = {
    m: Peer(f"mdpsolver {m.upper()}", partial(_mdpsolver_solve, m), "mdpsolver") for m in METHODS
}
TOOLBOX_PI = Peer("pymdptoolbox PI", _toolbox_solve, "mdptoolbox")
PLAIN_PI = Peer("plain JAX PI", _plain_policy_iteration)
PLAIN_VI = Peer("plain JAX VI", lambda m, tol: in_jax(partial(plain.value_iteration, tol=tol), m))

# The likeliest winners come first, since the best time so far limits the rest.
FOR_SPARSE = [QUANTECON["mpi"], QUANTECON["pi"], MDPSOLVER["mpi"], MDPSOLVER["pi"], TOOLBOX_PI]
FOR_DENSE = [QUANTECON["pi"], QUANTECON["mpi"], PLAIN_PI, *FOR_SPARSE[2:]]
FOR_GRADIENT = [
    Peer("Optimistix Newton", partial(_optimistix, "Newton"), "optimistix"),
    Peer("Optimistix sweeps", partial(_optimistix, "FixedPointIteration"), "optimistix"),
]
