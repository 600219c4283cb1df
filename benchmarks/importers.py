"""Building a model, beside building QuantEcon's from the same source. Both are checked by solving.

QuantEcon does not check the probabilities, and jaxdp does.
"""

import tempfile
from functools import partial

import jax
import numpy as np
import scipy.sparse

import jaxdp
from benchmarks import peers, truth
from benchmarks.harness import Case, Job
from benchmarks.models import Dense


def case(name, build, source, ours, theirs, peer="QuantEcon", finish=lambda x, _: x, **options):
    """`ours(source(model))` gives an MDP, and `theirs(source(model), gamma)` a DiscreteDP."""

    def prepare_ours(model, tol):
        given = source(model)
        return Job(
            lambda: jax.block_until_ready(ours(given)),
            lambda mdp: jaxdp.solve(mdp, model.gamma, tol=tol).v,
        )

    def prepare_theirs(model, tol):
        return Job(
            partial(theirs, source(model), model.gamma),
            lambda built: finish(built, model.gamma).solve("mpi", None, tol, peers.ENDLESS).v,
        )

    rival = peers.quantecon("", prepare_theirs)
    rival.name = peer
    return Case(name, build, prepare_ours, truth.optimal, [rival], **options)


def discrete_dp(P, R, gamma):
    """From an array `[S, A, S]`, or a sparse matrix with a row for every pair."""
    from quantecon.markov import DiscreteDP

    if scipy.sparse.issparse(P):
        return DiscreteDP(R.ravel(), P, gamma, *np.indices(R.shape).reshape(2, -1))
    return DiscreteDP(R, P, gamma)


def arrays(model):
    return model.P if isinstance(model, Dense) else model.rows(), model.R


def frame(model):
    import pandas

    state, action, _ = np.indices(model.successors.shape)
    columns = state, action, model.successors, model.probabilities, model.R[state, action]
    names = "state", "action", "next_state", "probability", "reward"
    return pandas.DataFrame(dict(zip(names, map(np.ravel, columns), strict=True)))


def csv(model):
    file = tempfile.TemporaryFile("w")  # noqa: SIM115 (it goes when the process does)
    frame(model).to_csv(file, index=False)
    file.flush()
    return f"/proc/self/fd/{file.fileno()}", file


def from_columns(columns, gamma):
    s, a, following, p, reward = map(np.asarray, columns)
    S, A = s.max() + 1, a.max() + 1
    P = scipy.sparse.csr_matrix((p, (s * A + a, following)), shape=(S * A, S))
    return discrete_dp(P, np.bincount(s * A + a, p * reward).reshape(S, A), gamma)


def from_frame(table, gamma):
    return from_columns([table[name] for name in table], gamma)


def from_environment(env, gamma):
    end = len(env.P)
    rows = [
        (s, a, end if over else following, p, reward)
        for s, row in env.P.items()
        for a, outcomes in row.items()
        for p, following, reward, over in outcomes
    ]
    return from_columns(zip(*rows, *((end, a, end, 1, 0) for a in env.P[0]), strict=True), gamma)
