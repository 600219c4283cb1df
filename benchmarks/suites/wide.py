"""Other families, solvers and functions against the fastest peer, in float64."""

from functools import partial
from importlib import import_module

import numpy as np

import jaxdp
from benchmarks import calls, families, importers, ours, peers, truth
from benchmarks.harness import Case
from benchmarks.peers import FOR_DENSE, FOR_SPARSE, MDPSOLVER, PLAIN_PI, QUANTECON, TOOLBOX_PI

FAMILIES = {  # a builder, its peers, and its small and large number of states
    "deterministic": (partial(families.garnet, A=4, K=1), FOR_SPARSE, 200, 100_000),
    "banded": (families.banded, FOR_SPARSE, 200, 50_000),
    "nearly decomposable": (families.decomposable, FOR_DENSE, 64, 1000),
    "1,000 actions": (partial(families.scattered, A=1000), FOR_DENSE, 10, 150),
    "2 actions": (partial(families.scattered, A=2), FOR_DENSE, 50, 2000),
    "heavily masked": (families.masked, FOR_SPARSE, 200, 20_000),
}
SAME_METHOD = {
    "value_iteration": [MDPSOLVER["vi"], QUANTECON["vi"], peers.PLAIN_VI],
    "policy_iteration": [MDPSOLVER["pi"], QUANTECON["pi"], PLAIN_PI, TOOLBOX_PI],
    "truncated_policy_iteration": [QUANTECON["mpi"], MDPSOLVER["mpi"]],
    "policy_evaluation": peers.FOR_SWEEPS,
    "evaluate": peers.FOR_EVALUATE,
    "occupancy": peers.FOR_OCCUPANCY,
    "stationary": peers.FOR_STATIONARY,
    "simulate": peers.FOR_SIMULATE,
}
DENSE = partial(families.scattered, S=600, A=8, gamma=0.95)
SPARSE = partial(families.garnet, S=20_000, gamma=0.95)


def solves(case):
    def solve(name, build, rivals, **options):
        return case(f"solve, {name}", build, ours.solve, truth.optimal, rivals, **options)

    for name, (build, rivals, *sizes) in FAMILIES.items():
        for label, S in zip(("small", "large"), sizes, strict=True):
            yield solve(f"{name}, {label}", partial(build, S=S), rivals)
    yield solve("Taxi", families.taxi, FOR_SPARSE, needs="gymnasium")
    yield solve("patients", families.patients, FOR_DENSE)
    for gamma in (0.5, 0.9, 0.9999, 0.99999):
        tol = max(1e-6, 1e-14 / (1 - gamma) ** 2)  # nearer than this, rounding decides
        build = partial(families.stock, S=500, A=8, gamma=gamma)
        yield solve(f"dense, gamma {gamma}", build, FOR_DENSE, tol=tol)
        if gamma in (0.5, 0.99999):
            build = partial(SPARSE, gamma=gamma)
            yield solve(f"sparse, gamma {gamma}", build, FOR_SPARSE, tol=tol)
    for count, S in (2, 300), (30, 100), (1000, 16), (100_000, 8):
        rivals = FOR_DENSE if count <= 1000 else [PLAIN_PI, QUANTECON["pi"]]  # or set-up drags
        yield solve(f"batch of {count:,}", partial(families.batch, count=count, S=S), rivals)
    yield solve("batch with one slow member", families.one_slow, FOR_DENSE)


def imports(case):
    mdp, ddp = (lambda x: jaxdp.MDP(*x)), (lambda x, gamma: importers.discrete_dp(*x, gamma))
    yield case("MDP, dense", DENSE, importers.arrays, mdp, ddp)
    yield case("MDP, sparse", SPARSE, importers.arrays, mdp, ddp)
    yield case(
        "from_arrays",
        DENSE,
        lambda model: (model.P.swapaxes(0, 1).copy(), model.R),
        lambda x: jaxdp.from_arrays(*x, "ass"),
        lambda x, gamma: ddp((np.ascontiguousarray(x[0].swapaxes(0, 1)), x[1]), gamma),
    )
    yield case(
        "from_quantecon",
        partial(families.masked, S=20_000),
        peers.discrete_dp,
        lambda x: jaxdp.from_quantecon(x),
        lambda x, gamma: type(x)(x.R, x.Q, gamma, x.s_indices, x.a_indices),
        needs="quantecon",
    )
    yield case(
        "from_gymnasium",
        families.taxi,
        lambda _: import_module("gymnasium.envs.toy_text").TaxiEnv(),
        lambda x: jaxdp.from_gymnasium(x),
        importers.from_environment,
        needs="gymnasium",
    )
    table = importers.frame, lambda x: jaxdp.from_table(x), importers.from_frame
    yield case("from_table", SPARSE, *table, needs="pandas")


def cases(options):
    precisions = ("float64", "float32")[: 1 + options.full]
    common = {"target": 2, "budget": 3, "repeat_for": 0.2, "precisions": precisions}
    yield from solves(partial(Case, **common))
    for call, rivals in SAME_METHOD.items():
        for kind, build in ("dense", DENSE), ("sparse", SPARSE):
            yield calls.case(f"{call}, {kind}", call, build, peers=rivals, **common)
    yield from imports(partial(importers.case, **common))
