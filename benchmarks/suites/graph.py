"""Protocols against Storm's sound mode, and at gamma .99 against QuantEcon, in float64."""

import tempfile
from functools import partial

import numpy as np
import scipy.sparse

import jaxdp
from benchmarks import peers, protocols
from benchmarks.harness import Case, Job, Peer, blocking

GAMMA = 0.99
FAMILIES = {  # layers, their width, the share of moves within one, and the question
    "deadline": (800, 300, 0.0, "Pmin"),
    "energy": (300, 500, 0.0, "Rmax"),
    "retries": (500, 400, 0.15, "Rmin"),
    "rooms": (1000, 90, 0.6, "Rmin"),
    "rounds": (40, 1000, 0.5, "Pmax"),
    "rooms for ever": (250, 90, 0.7, "LRAmax"),
}


def layered(rng, size, layers, width, back, kind):
    return protocols.layered(rng, max(int(layers * size), 2), width, back, kind=kind).shuffled(rng)


def corridor(length, rng, size):
    length = int(length * size)
    return protocols.corridor(length)._replace(reference=length - 1)


def relative(model, answer):
    """The answer at the start over the reference, so that an error counts by its own size."""
    return np.asarray(answer)[[model.initial]] / (model.reference or 1)


def ours(model, tol):
    return Job(blocking(model.answer, model.mdp()), partial(relative, model))


def ours_with_building(model, tol):
    return Job(blocking(lambda: model.answer(model.mdp())), partial(relative, model))


def storm_model(model):
    import stormpy

    P, starts = model.P, np.flatnonzero(np.append(model.actions, 0) == 0).tolist()
    entries = [f"\t\t{s} : {p!r}" for s, p in zip(P.indices.tolist(), P.data.tolist(), strict=True)]
    lines = ["@type: MDP\n@parameters\n\n@reward_models\nr"]
    lines += [f"@nr_states\n{P.shape[1]}\n@nr_choices\n{P.shape[0]}\n@model"]
    for s in range(P.shape[1]):
        labels = {
            "init": s == model.initial % P.shape[1],
            "goal": model.goal[s],
            "avoid": model.avoid[s],
        }
        lines.append(" ".join([f"state {s} [0]", *(name for name in labels if labels[name])]))
        for i in range(starts[s], starts[s + 1]):
            lines.append(f"\taction {i - starts[s]} [{float(model.rewards[i])!r}]")
            lines += entries[P.indptr[i] : P.indptr[i + 1]]
    with tempfile.NamedTemporaryFile("w", suffix=".drn") as file:
        print(*lines, sep="\n", file=file, flush=True)
        return stormpy.build_model_from_drn(file.name)


def storm(model, tol):
    import stormpy

    steps = f"<={model.horizon}" if model.horizon else ""
    path = f'!"avoid" U{steps} "goal"' if model.avoid.any() else f'F{steps} "goal"'
    query = "Rmax=? [LRA]" if model.kind == "LRAmax" else f"{model.kind}=? [{path}]"
    call = partial(stormpy.model_checking, storm_model(model), stormpy.parse_properties(query)[0])
    return Job(call, lambda result: relative(model, result.get_finite_value_vector()))


def with_reference(model):
    """A generated model's reference is plain value iteration; for a gain, Storm must agree."""
    if model.kind == "LRAmax":
        return model
    firsts, v = np.flatnonzero(model.actions == 0), np.zeros(len(model.goal))
    rewards = model.sign * (model.rewards if model.kind[0] == "R" else model.P @ model.goal)
    while True:
        old, v = v, np.maximum.reduceat(rewards + model.P @ v, firsts) * ~model.goal
        if np.allclose(old, v, 1e-13, 0):
            return model._replace(reference=model.sign * v[model.initial])


def truth(model, answer, tol):
    return answer if model.reference is None else [1.0]


def discounted(model):
    """The same pairs, which pay their rewards or for the goal, until they are there."""
    rewards = model.P @ model.goal if model.kind[0] == "P" else model.rewards
    rewards = rewards if model.kind == "LRAmax" else rewards * ~model.goal[model.states]
    return model._replace(rewards=model.sign * rewards)


def ours_discounted(model, tol):
    mdp = jaxdp.from_pairs(model.states, model.actions, model.P, model.rewards)
    return Job(blocking(jaxdp.solve, mdp, GAMMA, tol=tol), lambda solution: solution.v)


def quantecon(method, model, tol):
    from quantecon.markov import DiscreteDP

    ddp = DiscreteDP(
        model.rewards, scipy.sparse.csr_matrix(model.P), GAMMA, model.states, model.actions
    )
    return Job(lambda: ddp.solve(method, None, 2 * tol, peers.ENDLESS).v)


def swept(model, v, tol):
    """Value iteration from our answer, until its own bound is within `tol`."""
    firsts = np.flatnonzero(model.actions == 0)
    while True:
        old, v = v, np.maximum.reduceat(model.rewards + GAMMA * (model.P @ v), firsts)
        if abs(v - old).max() <= tol * (1 - GAMMA):
            return v


def cases(options):
    if options.folder:
        files = sorted(options.folder.glob("*.npz"))
        builders = {file.stem: lambda rng, size, file=file: protocols.read(file) for file in files}
    else:
        builders = {
            name: lambda rng, size, shape=shape: with_reference(layered(rng, size, *shape))
            for name, shape in FAMILIES.items()
        }
    case = partial(Case, repeat_for=0.6)
    rivals = [Peer("Storm", storm, "stormpy")]
    methods = [peers.quantecon(name.upper(), partial(quantecon, name)) for name in ("mpi", "pi")]
    for name, build in builders.items():
        yield case(f"solve {name}", build, ours, truth, rivals, 2)
        yield case(f"build {name}", build, ours_with_building, truth, rivals, 0.5)
        built = partial(lambda build, *args: discounted(build(*args)), build)
        yield case(f"discount {name}", built, ours_discounted, swept, methods, 1)
    for length in 100_000, 1_000_000:
        yield case(f"corridor of {length:,}", partial(corridor, length), ours, truth)
