"""Gradients, other criteria, scale and overheads, each against its own target."""

from functools import partial
from importlib import import_module

import jax
import numpy as np

import jaxdp
from benchmarks import calls, families, importers, ours, peers, truth
from benchmarks.harness import Case, Job, blocking

case = partial(Case, repeat_for=0.5, budget=10)
SOLVE = ours.solve, truth.optimal
TIMES = "times as long", lambda ours, other: ours["seconds"] / other["seconds"]
MEMORY = "times the model", lambda ours, _: 1 + ours["memory"] / ours["model"]
WARM = "ms", lambda ours, _: 1000 * ours["seconds"]
FIRST = "s at first", lambda ours, _: ours["first"]
SINGLE = {"precisions": ["float32"]}


def gradient(name, build):
    alone = case("value alone", build, partial(ours.solve, transform=jax.jit), truth.optimal)
    both = ours.gradient, truth.gradient
    return case(f"value and gradient, {name}", build, *both, target=2, cost=TIMES, baseline=alone)


def finite(name, build):
    def induct(mdp, gamma, tol):
        return jaxdp.backward_induction(mdp, truth.HORIZON, gamma)

    prepare = partial(ours.solve, solver=induct)
    return case(f"finite horizon, {name}", build, prepare, truth.finite, peers.FOR_FINITE, 2)


def average(name, build):
    rivals = {"peers": peers.FOR_AVERAGE, "target": 2, "budget": 10}
    return calls.case(f"average reward, {name}", "solve_average", build, **rivals)


def undiscounted(name, build):
    near = case("gamma .999", partial(build, gamma=0.999), *SOLVE)
    exact = partial(build, gamma=1.0), ours.solve, truth.total
    return case(f"gamma 1, {name}", *exact, target=3, cost=TIMES, baseline=near)


def birth_death():
    """Against policy iteration with sparse LU; and ten times the states in as much more time."""

    def queue(name, S, gamma, **options):
        build = partial(families.birth_death, S=S, gamma=gamma)
        return case(f"birth-death, {name}", build, *SOLVE, **options)

    for gamma in 0.995, 0.999, 0.9999:
        yield queue(f"gamma {gamma}", 20_000, gamma, peers=[peers.QUANTECON["pi"]], target=3)
    tenth = queue("a tenth of the size", 100_000, 0.999)
    yield queue("a million states", 1_000_000, 0.999, target=10, cost=TIMES, baseline=tenth)


def build_and_solve(model, tol):
    """From arrays on the device, so that what the MDP keeps counts as extra."""
    arrays = type(model)(*jax.block_until_ready(jax.device_put(model[:-1])), model.gamma)
    return Job(blocking(lambda: jaxdp.solve(arrays.mdp(), model.gamma, tol=tol).v))


def first_calls():
    """Building and solving, with compilation."""

    def first(name, build, target, prepare=build_and_solve, right=truth.optimal):
        return case(f"first call, {name}", build, prepare, right, (), target, FIRST, **SINGLE)

    dense = partial(families.scattered, S=300, A=4, gamma=0.9)
    yield first("small", partial(dense, S=25), 1)
    yield first("dense", dense, 1)
    yield first("sparse", partial(families.garnet, S=5000), 1)
    yield first("certificate", partial(families.decomposable, S=300), 2)
    yield first("gamma 1", partial(families.patients, gamma=1.0), 2, right=truth.total)
    yield first("vmap", partial(dense, gamma=np.linspace(0.5, 0.9, 16)), 2, ours.solve)
    yield first("grad", dense, 2, ours.gradient, truth.gradient)


def cases(options):
    tiny = partial(families.scattered, S=8, A=2, gamma=0.9)
    medium = partial(families.stock, S=500, A=10)
    sparse = partial(families.garnet, S=50_000)
    backup = partial(calls.case, call="bellman", **SINGLE)
    tenth = backup("a tenth of the size", build=lambda rng, size: families.huge(rng, size / 10))
    mdpax = [peers.mdpax(m, options.mdpax_python) for m in ("PolicyIteration", "ValueIteration")]
    fresh = build_and_solve, truth.optimal
    return [
        gradient("batch", families.batch),
        gradient("sweep", families.sweep),
        gradient("dense", families.stock),
        finite("dense", partial(families.stock, S=1000, A=10)),
        finite("sparse", sparse),
        finite("batch", partial(families.batch, count=1024)),
        average("dense", medium),
        average("sparse", sparse),
        undiscounted("patients", families.patients),
        undiscounted("maze", families.maze),
        case("ten million states, solve", families.huge, *fresh, (), 3, MEMORY, **SINGLE),
        backup(
            "ten million states, backup", build=families.huge, target=10, cost=TIMES, baseline=tenth
        ),
        case("tiny model, warm call", tiny, *SOLVE, (), 0.2, WARM, **SINGLE),
        *birth_death(),
        *first_calls(),
        importers.case(
            "table of a million rows",
            partial(families.garnet, S=25_000),
            importers.csv,
            lambda csv: jaxdp.read_csv(csv[0]),
            lambda csv, _: import_module("pandas").read_csv(csv[0]),
            "pandas",
            importers.from_frame,
            target=3,
            cost=TIMES,
            needs="pandas",
        ),
        case("perishable inventory", families.inventory, *SOLVE, mdpax, 2, tol=1e-3, budget=90),
    ]
