"""Published figures, reproduced with the ready-made problems and the solvers.

A figure holds to the digits that were printed; float32 adds the solver's own error bound. Those
marked "computed" are in no source: they come from a formula or an independent NumPy solver.
All hold in float32. Those with few digits, on a program of their own, aren't repeated in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxdp
from jaxdp import problems
from tests.families import float32_only, quick_jit

pytestmark = pytest.mark.usefixtures("precision")

DIRECTIONS = "^>v<o"


def table(text):
    return np.array(text.replace("|", " ").split(), float)


def actions(text):
    return np.array([DIRECTIONS.index(arrow) for arrow in "".join(text.split())])


def run(solver, *args, **options):
    """float32 must succeed by default; float64 is asked for all the digits that sources print."""
    solution = solver(*args, tol=5e-12 if jax.config.jax_enable_x64 else None, **options)
    assert solution.converged
    return solution


def assert_figure(got, want, tolerance, *solutions):
    bound = sum(float(s.error_bound) for s in solutions if s.v.dtype == np.float32)
    got = np.ravel(np.asarray(got, float))
    np.testing.assert_allclose(got, np.ravel(want), rtol=0, atol=tolerance + 1e-12 + bound)


def zhao_grid(layout, penalty=-1):
    return problems.gridworld(layout, penalty=penalty, bump=-1, stay=True)


@float32_only
class TestZhaoSmallGrids:
    """Shiyu Zhao, Mathematical Foundations of Reinforcement Learning, chapters 2 and 4."""

    def test_value_iteration_on_2x2(self):
        mdp = zhao_grid(".x .T")
        sol = run(jaxdp.value_iteration, mdp, 0.9, trace=3)
        q0, q1 = (jaxdp.q_values(mdp, v, 0.9) for v in sol.trace.v[:2])
        table_4_2 = "-1 -1 0 -1 0 | -1 -1 1 0 -1 | 0 1 -1 -1 0 | -1 -1 -1 0 1"
        table_4_3 = "-1 -.1 .9 -1 0 | -.1 -.1 1.9 0 -.1 | 0 1.9 -.1 -.1 .9 | -.1 -.1 -.1 .9 1.9"
        assert_figure(q0, table(table_4_2), 0, sol)
        assert_figure(q1, table(table_4_3), 0, sol)
        assert_figure(sol.trace.v[1:], table("0 1 1 1 | .9 1.9 1.9 1.9"), 0, sol)  # page 61
        assert (q0[np.arange(4), actions("ov >o")] == q0.max(1)).all()  # state 0 has a tie
        np.testing.assert_array_equal(sol.trace.policy[1], actions("vv >o"))
        np.testing.assert_array_equal(sol.policy, actions("vv >o"))
        assert_figure(sol.v, [9, 10, 10, 10], 1e-9, sol)  # computed

    def test_a_poor_policy_on_2x2(self):
        sol = run(jaxdp.policy_evaluation, zhao_grid(".x .T"), actions(">v >o"), 0.9)
        assert_figure(sol.v, [8, 10, 10, 10], 1e-9, sol)  # page 37
        assert_figure(sol.q[0], [6.2, 8, 9, 6.2, 7.2], 1e-9, sol)

    def test_policy_iteration_on_1x2(self):
        mdp = zhao_grid(".T").replace(mask=np.tile([False, True, False, True, True], (2, 1)))
        left = run(jaxdp.policy_evaluation, mdp, actions("<<"), 0.9, trace=4)
        assert_figure(left.trace.v[1:], table("-1 0 | -1.9 -.9 | -2.71 -1.71"), 0, left)  # page 67
        assert_figure(left.v, [-10, -9], 1e-9, left)
        table_4_5 = "-10 -9 -7.1 | -9 -7.1 -9.1"
        assert_figure(left.q[:, actions("<o>")], table(table_4_5), 1e-9, left)

        sol = run(jaxdp.policy_iteration, mdp, 0.9, policy0=actions("<<"), trace=4)
        np.testing.assert_array_equal(sol.trace.policy, actions("<< >o >o >o").reshape(4, 2))
        np.testing.assert_array_equal(sol.policy, actions(">o"))  # page 68
        assert_figure(sol.v, [10, 10], 1e-9, sol)  # computed


class TestZhao5x5:
    """The same book's larger grid, and the slides of its lecture 4."""

    MAP = "..... .xx.. ..x.. .xTx. .x..."
    DETOUR = ">>>>v ^^>>v ^<v>v ^>o<v ^>^<<"
    OTHER_DETOUR = ">>>vv ^^>vv ^<v>v ^>o<v ^>^<<"
    DETOUR_VALUES = """3.5 3.9 4.3 4.8 5.3 | 3.1 3.5 4.8 5.3 5.9 | 2.8 2.5 10 5.9 6.6
                       2.5 10 10 10 7.3 | 2.3 9 10 9 8.1"""

    @pytest.mark.parametrize(
        ("gamma", "penalty", "policy", "values"),
        [
            (
                0.9,
                -1,
                "v>vvv vvvvv >>vvv >>o<< ^>^<<",
                """5.8 5.6 6.2 6.5 5.8 | 6.5 7.2 8 7.2 6.5 | 7.2 8 10 8 7.2
                   8 10 10 10 8 | 7.2 9 10 9 8.1""",
            ),
            (0.5, -1, DETOUR, "0 0 0 0 0 | 0 0 0 0 .1 | 0 0 2 .1 .1 | 0 2 2 2 .2 | 0 1 2 1 .5"),
            (
                0.0,
                -1,
                "vo<vv ^v^o^ oovov v>o<^ ^>^<<",
                "0 0 0 0 0 | 0 0 0 0 0 | 0 0 1 0 0 | 0 1 1 1 0 | 0 0 1 0 0",
            ),
            (0.9, -10, DETOUR, DETOUR_VALUES),
        ],
        ids="abcd",
    )
    def test_figure_3_4(self, gamma, penalty, policy, values):
        mdp = zhao_grid(self.MAP, penalty)
        best, shown = run(jaxdp.solve, mdp, gamma), run(jaxdp.evaluate, mdp, actions(policy), gamma)
        assert_figure(best.v, table(values), 0.05, best)
        assert_figure(shown.v, best.v, 1e-9, best, shown)

    @pytest.mark.parametrize(
        ("penalty", "policy", "values"),
        [
            (-1, OTHER_DETOUR, DETOUR_VALUES),
            (-1, DETOUR, DETOUR_VALUES),
            (
                -1,
                ">" * 25,
                """-6.6 -7.3 -8.1 -9 -10 | -8.5 -8.3 -8.1 -9 -10 | -7.5 -8.3 -8.1 -9 -10
                   -7.5 -7.2 -9.1 -9 -10 | -7.6 -7.3 -8.1 -9 -10""",
            ),
            (
                -1,
                "><<^^ vo>v> <>v<o ov^^> o>o>o",
                """0 0 0 -10 -10 | -9 -10 -.4 -.5 -10 | -10 -.5 .5 -.5 0
                   0 -1 -.5 -.5 -10 | 0 0 0 0 0""",
            ),
            (
                -10,
                "o" * 25,
                "0 0 0 0 0 | 0 -100 -100 0 0 | 0 0 -100 0 0 | 0 -100 10 -100 0 | 0 -100 0 0 0",
            ),
            (
                -10,
                "v>><< vv>v< vovoo v>o<v ^>^>o",
                "0 0 0 0 0 | 0 0 0 0 0 | 0 0 10 0 0 | 0 10 10 10 0 | 0 9 10 0 0",
            ),
            (
                -10,
                "oo>v< ^^>vv v<v>v o>o<v o>^<<",
                """0 0 4.3 4.8 4.3 | 0 0 4.8 5.3 5.9 | 0 0 10 5.9 6.6
                   0 10 10 10 7.3 | 0 9 10 9 8.1""",
            ),
            (-10, OTHER_DETOUR, DETOUR_VALUES),
        ],
        ids=["2.7a-1", "2.7a-2", "2.7b-1", "2.7b-2", "4.4a", "4.4b", "4.4f", "4.4h"],
    )
    def test_values_of_the_policies_in_figure(self, penalty, policy, values):
        sol = run(jaxdp.evaluate, zhao_grid(self.MAP, penalty), actions(policy), 0.9)
        assert_figure(sol.v, table(values), 0.05, sol)

    def truncated_errors(self, sweeps, in_place):
        """The Euclidean error after each round, from the policy that stays, until below .01."""
        with jax.enable_x64(True):
            best = np.asarray(run(jaxdp.solve, zhao_grid(self.MAP, -10), 0.9).v)
        options = dict(sweeps=sweeps, in_place=in_place, policy0=actions("o" * 25), trace=100)
        sol = jaxdp.truncated_policy_iteration(zhao_grid(self.MAP, -10), 0.9, tol=1e-3, **options)
        errors = np.linalg.norm(np.asarray(sol.trace.v) - best, axis=1)
        return errors[: np.flatnonzero(errors < 0.01)[0] + 1]

    @pytest.mark.parametrize(
        ("sweeps", "markers", "tolerance", "curve"),
        [
            (
                1,
                [58],
                0.02,
                """33.01 51.15 29.88 27.40 25.43 23.62 21.97 19.90 17.92 16.03 14.62 13.03 10.74
                   9.67 8.70 7.83 7.05 6.34 5.71 5.14""",
            ),
            (
                3,
                [20],
                0.02,
                """33.01 89.50 25.73 22.78 20.37 18.42 16.82 11.46 3.03 2.21 1.61 1.17 .86 .62 .45
                   .33 .24 .18 .13 .09""",
            ),
            (6, [11], 0.02, "33.01 136.46 23.49 21.01 19.14 17.61 16.31 1.53 .24 .13 .08"),
            (100, [9, 10], 0.1, "33.01 265.33 22.55 20.68 19.03 17.57 16.30 1.36"),  # a tie decides
        ],
        ids=["1", "3", "6", "100"],
    )
    def test_truncated_curves_digitised_from_slide_38(self, sweeps, markers, tolerance, curve):
        errors = self.truncated_errors(sweeps, in_place=True)
        assert_figure(errors[: len(table(curve))], table(curve), tolerance)
        assert (errors < 0.1).argmax() + 1 in markers

    @float32_only
    def test_truncated_with_synchronous_sweeps(self):
        points = [len(self.truncated_errors(sweeps, in_place=False)) for sweeps in (1, 3, 6, 100)]
        assert points == [82, 28, 15, 10]  # computed


class TestSilver:
    """David Silver's UCL course, lecture 3, after Sutton and Barto's chapter 4."""

    @float32_only
    def test_random_policy_on_slides_30_and_31(self):
        mdp = problems.gridworld("G... .... .... ...G", step=-1, target=0)
        sol = run(jaxdp.policy_evaluation, mdp, np.full((16, 4), 0.25), 1.0, trace=11)
        tables = {
            0: "0 0 0 0 | 0 0 0 0 | 0 0 0 0 | 0 0 0 0",
            1: "0 -1 -1 -1 | -1 -1 -1 -1 | -1 -1 -1 -1 | -1 -1 -1 0",
            2: "0 -1.7 -2 -2 | -1.7 -2 -2 -2 | -2 -2 -2 -1.7 | -2 -2 -1.7 0",
            3: "0 -2.4 -2.9 -3 | -2.4 -2.9 -3 -2.9 | -2.9 -3 -2.9 -2.4 | -3 -2.9 -2.4 0",
            10: "0 -6.1 -8.4 -9 | -6.1 -7.7 -8.4 -8.4 | -8.4 -8.4 -7.7 -6.1 | -9 -8.4 -6.1 0",
        }
        for k, values in tables.items():
            assert_figure(sol.trace.v[k], table(values), 0.05, sol)
        limit = "0 -14 -20 -22 | -14 -18 -20 -20 | -20 -20 -18 -14 | -22 -20 -14 0"
        assert_figure(sol.v, table(limit), 1e-9, sol)

        optimal = "* < < v<   ^ ^< v< v   ^ ^> >v v   ^> > > *"
        arrows = {
            1: "* < * *   ^ * * *   * * * v   * * > *",
            2: "* < < *   ^ ^< * v   ^ * >v v   * > > *",
            3: optimal,
            10: optimal,
        }
        for k, cells in arrows.items():
            q = jaxdp.q_values(mdp, sol.trace.v[k], 1.0)
            tied = q >= q.max(1, keepdims=True) - 1e-9 - 16 * np.spacing(abs(q).max())
            drawn = ["".join(np.array(list("^>v<"))[row]) for row in np.asarray(tied)]
            assert drawn == cells.replace("*", "^>v<").split()

        best = run(jaxdp.value_iteration, mdp, 1.0, trace=7)
        distances = "0 1 2 3 | 1 2 3 2 | 2 3 2 1 | 3 2 1 0"  # computed
        assert_figure(best.v, -table(distances), 1e-9, best)

    @float32_only
    def test_shortest_path_on_slide_39(self):
        mdp = problems.gridworld("G... .... .... ....", step=-1, target=0)
        sol = run(jaxdp.value_iteration, mdp, 1.0, trace=7)
        distance = np.indices((4, 4)).sum(0).ravel()
        assert_figure(sol.trace.v, -np.minimum(distance, np.arange(7)[:, None]), 0, sol)

    def test_jacks_car_rental_on_slide_36(self):
        mdp = problems.jacks_car_rental()
        sol = jaxdp.policy_iteration(mdp, 0.9, policy0=np.full(441, 5), trace=8)
        # Digitised: for each number of cars at the first site, the numbers at the second site
        # from which one car fewer is moved.
        contours = """8 10 13 18 | 9 12 17 | 11 16 | 15 20 | 19 | 3 | 2 4 | 1 3 5 | 2 4 6 |
            1 3 5 6 | 2 4 5 6 | 1 3 4 5 7 | 2 3 4 6 7 | 2 3 5 6 7 | 2 4 5 6 7 | 3 4 5 6 7 |
            3 4 5 6 8 | 3 4 5 7 9 | 3 4 6 8 12 | 3 5 7 11 16 | 4 6 10 15 18"""
        moves = [
            len(row) * (first >= 5) - np.searchsorted(row, np.arange(21), "right")
            for first, row in enumerate(map(table, contours.split("|")))
        ]
        np.testing.assert_array_equal(sol.policy.reshape(21, 21) - 5, moves)
        assert np.diff(sol.trace.policy, axis=0).any(1).sum() == 4
        assert_figure(sol.v[::440], [421.414, 636.990], 5e-4, sol)  # computed


class TestSuttonAndBarto:
    """Reinforcement Learning: An Introduction, examples 4.3 and 13.1."""

    @pytest.mark.parametrize("win", [0.25, 0.4])
    def test_gambler(self, win):
        mdp, capital = problems.gambler(win=win), np.arange(101)
        best = run(jaxdp.solve, mdp, 1.0)
        all_in = np.arange(51) == np.minimum(capital, 100 - capital)[:, None]
        bold = run(jaxdp.solve, mdp.replace(mask=all_in), 1.0)
        assert_figure(bold.v, best.v, 1e-9, best, bold)
        quarters = {0.25: [0.0625, 0.25, 0.4375], 0.4: [0.16, 0.4, 0.64]}  # p^2, p, p + (1 - p) p
        assert_figure(best.v[25:100:25], quarters[win], 1e-9, best)
        if win == 0.25:  # a public notebook's solution, which stopped short of convergence
            printed = [7.24792480e-05, 7.08471239e-03, 0.250217438, 0.683960814, 0.837972371]
            assert_figure(best.v[np.array([1, 10, 51, 94, 99])], printed, 1e-5, best)

    @float32_only
    def test_short_corridor(self):
        following = np.array([[0, 1], [2, 0], [1, 3], [3, 3]])
        mdp = jaxdp.MDP(np.eye(4)[following], -np.ones(4), terminal=[3])

        def start_value(right):
            sol = jaxdp.evaluate(mdp, jnp.tile(jnp.array([1 - right, right]), (4, 1)), 1.0)
            return sol.v[0], sol

        slope = quick_jit(jax.grad(start_value, has_aux=True))
        for right, value, tolerance in [(0.59, -11.6, 0.06), (0.95, -44, 0.5), (0.05, -82, 0.5)]:
            sol = slope(right)[1].check()
            assert_figure(sol.v[0], value, tolerance, sol)
        best = scipy.optimize.brentq(lambda right: slope(right)[0], 0.05, 0.95)
        assert_figure(best, 0.59, 0.005)
        assert_figure(best, 2 - np.sqrt(2), 1e-6)  # computed


@pytest.mark.parametrize(
    ("layout", "steps", "chance", "with_no_limit"),
    [
        ("SFFF FHFH FFFH HFFG", 100, 0.74, 14 / 17),
        ("SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG", 200, 0.91, 1),
    ],
    ids=["4x4", "8x8"],
)
@float32_only
def test_frozen_lake(layout, steps, chance, with_no_limit):
    """The optima noted in Gymnasium's registry; those with no time limit are computed."""
    walled = [row.ljust(8, "#") for row in [*layout.split(), *[""] * 8][:8]]  # compiles once
    mdp = problems.gridworld(walled, penalty=0, slip=2 / 3)
    timed, untimed = jaxdp.backward_induction(mdp, steps), run(jaxdp.solve, mdp, 1.0)
    assert_figure(timed.v[0, 0], chance, 0.005, timed)
    assert_figure(untimed.v[0], with_no_limit, 1e-8, untimed)


def test_puterman_inventory():
    """Puterman, Markov Decision Processes, 3.2.2 and 4.6.1, as NREL's dynamo gives them."""
    mdp = problems.inventory()
    sol = jaxdp.backward_induction(mdp, 3)
    values = "4.1875 8.0625 12.125 14.1875 | 2 6.25 10 10.5 | 0 5 6 5 | 0 0 0 0"
    assert_figure(sol.v, table(values), 0, sol)
    assert sol.policy.tolist() == [[3, 0, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]]

    average, discounted = run(jaxdp.solve_average, mdp), run(jaxdp.solve, mdp, 0.9)
    assert_figure(average.gain, 2.2045, 5e-5, average)  # computed
    assert_figure(discounted.v, [17.5318, 21.7213, 25.4442, 27.5318], 5e-5, discounted)  # computed


def test_forest():
    """The examples in pymdptoolbox's docstrings."""
    mdp = problems.forest()
    sol = run(jaxdp.policy_iteration, mdp, 0.9)
    assert_figure(sol.v, [26.244, 29.484, 33.484], 1e-9, sol)
    assert sol.policy.tolist() == [0, 0, 0]

    sol = jaxdp.backward_induction(mdp, 3, 0.9)
    assert_figure(sol.v, table("2.6973 5.9373 9.9373 | .81 3.24 7.24 | 0 1 4 | 0 0 0"), 1e-9, sol)
    assert sol.policy.tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]

    sol = run(jaxdp.solve_average, mdp)
    assert_figure(sol.gain, 3.24, 1e-9, sol)


class TestQuantEconGrowth:
    """The output of QuantEcon's lecture on discrete dynamic programming."""

    def model(self):
        """Store some of the stock and eat the rest; then 0 to 10 more units come."""
        stock, stored, harvest = np.ogrid[:16, :6, :11]
        successors = np.broadcast_to(stored + harvest, (16, 6, 11))
        P, eaten = jaxdp.Sparse(successors, np.full((16, 6, 11), 1 / 11)), (stock - stored)[..., 0]
        return jaxdp.MDP(P, np.sqrt(abs(eaten)), mask=eaten >= 0)

    def test_values_and_policy(self):
        sol = run(jaxdp.solve, self.model(), 0.9)
        values = """19.01740221695992 20.017402216959916 20.431615779333015 20.749453024528794
            21.040780991093488 21.30873018352461 21.544798161024403 21.76928181079986
            21.982703576083246 22.1882432282385 22.384504796519916 22.578077363861723
            22.761091269771118 22.943767083452716 23.115339958706524 23.277617618874903"""
        assert_figure(sol.v, table(values), 1e-11, sol)
        assert sol.policy.tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 5, 5, 5]

    @pytest.mark.parametrize(
        ("gamma", "lowest", "highest"),
        [
            (
                0.9,
                """0.01732186732186732 0.041210632119723034 0.05773955773955773
                   0.07426848335939244 0.08095823095823096""",
                """0.0735872235872236 0.049698458789367884 0.033169533169533166
                   0.016640607549698462 0.009950859950859951""",
            ),
            (
                0.99,
                """0.005469129800680602 0.023213417598444343 0.03147788040836169
                   0.04800680602819641 0.056271268838113765""",
                """0.0854399611084103 0.06769567331064659 0.059431210500729234
                   0.042902284880894495 0.03463782207097716""",
            ),
        ],
        ids=["0.9", "0.99"],
    )
    def test_stationary_distribution(self, gamma, lowest, highest):
        mdp = self.model()
        shares = jaxdp.stationary(mdp, jaxdp.solve(mdp, gamma).policy)
        printed = [*table(lowest), *[1 / 11] * 6, *table(highest)]
        assert_figure(shares, printed, 4 * np.finfo(shares.dtype).eps)  # it has no error bound
