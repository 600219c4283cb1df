"""The peers. Each builds its own form of the model, and compiles, before the clock starts."""

import functools
import itertools
import json
import subprocess
from functools import partial
from pathlib import Path

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse import linalg

from benchmarks import families, plain, truth
from benchmarks.harness import Job, Peer, Skip, blocking
from benchmarks.models import Dense, chain, followed, joined, members, some_policy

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


def _mdpsolver_solve(algorithm, model, tol, read=lambda v: v, **options):
    entries = np.count_nonzero(model[0]) if isinstance(model, Dense) else model[0].size
    entries = model.R.size * len(model.shock) if hasattr(model, "shock") else entries
    if entries * np.size(model.gamma) > MOST_LISTED:
        raise Skip("too large for Python lists")
    options["parallel"] = entries > 10_000 * len(members(model))  # threads slow small models
    return each(
        model,
        _mdpsolver_model,
        lambda solver: solver.solve(algorithm, tol, **options),
        lambda solver, _: read(np.array(solver.getValueVector())),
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


def _mdpsolver_gain(algorithm, model, tol):
    def gain(bias):
        change = (model.R + (model.rows() @ bias).reshape(model.R.shape)).max(1) - bias
        return (change.min() + change.max()) / 2

    return _mdpsolver_solve(algorithm, model, tol, gain, criterion="average")


def _toolbox_gain(model, tol):
    from mdptoolbox.mdp import RelativeValueIteration

    solver = RelativeValueIteration(*_toolbox_arrays(model), tol, ENDLESS)
    return Job(solver.run, lambda _: solver.average_reward, single_use=True)


def _quantecon_finite(model, tol):
    from quantecon.markov import backward_induction

    return each(model, discrete_dp, lambda ddp: backward_induction(ddp, truth.HORIZON)[0])


def _quantecon_evaluate(model, tol):
    return Job(partial(discrete_dp(model).evaluate_policy, some_policy(model)))


def _quantecon_sweeps(model, tol):
    ddp, policy = discrete_dp(model), some_policy(model)

    def sweep():
        v = np.zeros(len(policy))
        ddp.operator_iteration(ddp.T_sigma(policy), v, ENDLESS, tol * (1 - model.gamma))
        return v

    return Job(sweep)


def _quantecon_stationary(model, tol):
    ddp, policy = discrete_dp(model), some_policy(model)
    if len(policy) > MOST_DENSIFIED:
        raise Skip("too large for dense matrices")
    return Job(lambda: ddp.controlled_mc(policy).stationary_distributions[0])


def _quantecon_simulate(model, tol):
    ddp, policy = discrete_dp(model), some_policy(model)
    rewards = followed(model).R[:, 0]
    return Job(
        lambda: rewards[ddp.controlled_mc(policy).simulate(truth.STEPS, 0, None, 0)], np.mean
    )


def _scipy(equations, method, model, tol):
    """Select the policy's rows, and solve the linear `equations(P, rewards, gamma)`."""
    S, A = model.R.shape
    rows = model.P.reshape(S * A, S) if isinstance(model, Dense) else model.rows()
    chosen = np.arange(S) * A + some_policy(model)

    def solve():
        matrix, right = equations(rows[chosen], model.R.ravel()[chosen], model.gamma)
        if method == "BiCGSTAB":  # this residual is enough for an error within tol
            return linalg.bicgstab(matrix, right, rtol=0, atol=tol * (1 - model.gamma))[0]
        return (linalg.spsolve if scipy.sparse.issparse(rows) else scipy.linalg.solve)(
            matrix, right
        )

    return Job(solve)


def _by_scipy(equations):
    return [Peer(f"SciPy {m}", partial(_scipy, equations, m)) for m in ("BiCGSTAB", "direct")]


def _arpack(model, tol):
    P = chain(model).T
    return Job(lambda: linalg.eigs(P, 1, tol=tol / 100)[1][:, 0].real, lambda x: x / x.sum())


def mdpax(method, python):
    """MDPax on an `Inventory`, in a process of its own environment that solves when asked."""

    def prepare(model, tol):
        if not python:
            raise Skip("needs --mdpax-python")
        settings = model.LIFE, model.R.shape[1] - 1, len(model.demand) - 1, model.gamma, tol
        command = [python, Path(__file__).with_name("mdpax_server.py"), method, *map(str, settings)]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

        def ask(request):
            server.stdin.write(request + b"\n")
            server.stdin.flush()
            return json.loads(server.stdout.readline())

        ask(b"warm up")
        return Job(partial(ask, b"solve"), lambda _: ask(b"values"))

    return Peer(f"MDPax {method}", prepare)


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
FOR_AVERAGE = [
    Peer("pymdptoolbox RVI", _toolbox_gain, "mdptoolbox"),
    *(Peer(f"mdpsolver {m.upper()}", partial(_mdpsolver_gain, m), "mdpsolver") for m in METHODS),
]
FOR_FINITE = [quantecon("", _quantecon_finite)]
FOR_SWEEPS = [quantecon("sweeps", _quantecon_sweeps)]
FOR_EVALUATE = [*_by_scipy(truth.value_equations), quantecon("", _quantecon_evaluate)]
FOR_OCCUPANCY = _by_scipy(truth.visit_equations)
FOR_STATIONARY = [Peer("SciPy ARPACK", _arpack), quantecon("", _quantecon_stationary)]
FOR_SIMULATE = [quantecon("", _quantecon_simulate)]
