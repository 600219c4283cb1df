"""What the plots draw, read back from the axes."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.patches import Circle
from matplotlib.quiver import Quiver

import jaxdp
from jaxdp import plot

MAP = "S.# ..G"


@pytest.fixture(autouse=True)
def render_and_close():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def solution():
    return jaxdp.value_iteration(jaxdp.problems.gridworld(MAP), 0.5, trace=10)


def arrows(ax):
    """{(row, column, direction): length}"""
    (quiver,) = [artist for artist in ax.collections if isinstance(artist, Quiver)]
    names = {(0, -1): "^", (1, 0): ">", (0, 1): "v", (-1, 0): "<"}
    return {
        (round(y), round(x), names[np.sign(u), np.sign(v)]): abs(u + v)
        for x, y, u, v in zip(quiver.X, quiver.Y, quiver.U, quiver.V, strict=True)
    }


def heights(ax):
    return [line.get_ydata().tolist() for line in ax.lines]


def test_a_solution_shows_its_values_and_every_tied_action(solution):
    ax = plot.grid(MAP, solution)
    assert set(arrows(ax)) == {(0, 0, ">"), (0, 0, "v"), (0, 1, "v"), (1, 0, ">"), (1, 1, ">")}
    texts = {tuple(np.round(text.get_position()[::-1])): text.get_text() for text in ax.texts}
    assert texts == {(0, 0): "0.25", (0, 1): "0.50", (1, 0): "0.50", (1, 1): "1.00", (1, 2): "G"}
    assert ax.yaxis_inverted()


def test_another_order_of_actions_and_a_failed_state():
    _, given = plt.subplots()
    assert plot.grid((1, 4), policy=[0, 1, 4, -1], arrows="<v>^o", ax=given) is given
    assert set(arrows(given)) == {(0, 0, "<"), (0, 1, "v")}
    assert [patch.center for patch in given.patches if isinstance(patch, Circle)] == [(2, 0)]


def test_probabilities_set_the_lengths_of_arrows():
    lengths = arrows(plot.grid(".", policy=[[0.25, 0.75, 0, 0]]))
    assert lengths.keys() == {(0, 0, "^"), (0, 0, ">")}
    assert lengths[0, 0, ">"] == pytest.approx(3 * lengths[0, 0, "^"])


def test_a_large_grid_has_a_colour_bar_and_no_numbers():
    values = np.arange(1200.0)
    ax = plot.grid((30, 40), values)
    assert not ax.texts and len(ax.figure.axes) == 2
    np.testing.assert_array_equal(ax.images[0].get_array(), values.reshape(30, 40))


def test_convergence_ends_where_the_run_did(solution):
    np.testing.assert_allclose(heights(plot.convergence(solution)), [[1, 0.5, 0.25, 0]], atol=1e-6)
    ax = plot.convergence({"_mine": solution}, np.zeros(6))
    np.testing.assert_allclose(heights(ax), [[0, 1, 1, 1]], atol=1e-6)
    assert ax.get_yscale() == "log"
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_mine"]


def test_values_and_policy_against_the_state(solution):
    assert heights(plot.values(solution)) == [solution.v.tolist()]
    assert heights(plot.policy(solution)) == [solution.policy.tolist()]
    assert heights(plot.values([[1, 2], [3, 4]])) == [[1, 2], [3, 4]]


def test_each_shock_gets_a_line_and_labels_stay_text():
    ax = plot.policy([0, 1, 1, 2, -1, 2], [5, 6, 7], [0.5, 1.5, 2.5], labels=["$\\no$", "b"])
    np.testing.assert_array_equal(heights(ax), [[0.5, 1.5, np.nan], [1.5, 2.5, 2.5]])
    assert ax.lines[0].get_xdata().tolist() == [5, 6, 7]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$\\no$", "b"]


def test_the_returned_policy_stands_out_among_ties():
    """At gamma 1 every step that risks nothing ties, and going up for ever never arrives."""
    sol = jaxdp.solve(jaxdp.problems.gridworld("..G"), 1.0)
    (quiver,) = [x for x in plot.grid("..G", sol).collections if isinstance(x, Quiver)]
    is_dark = quiver.get_facecolor()[:, 0] < 0.3
    assert len(is_dark) == 8 and (quiver.U[is_dark] > 0).tolist() == [True, True]


def test_formats_and_a_gymnasium_map():
    def texts(values, **options):
        return [text.get_text() for text in plot.grid((1, 3), values, **options).texts]

    assert texts([1, -1e-9, -np.inf], fmt="+.2f") == ["+1.00", "+0.00", "-inf"]
    assert texts([1, 2, -3]) == texts([1.2, 2, -3], fmt="d") == ["1", "2", "-3"]
    desc = np.asarray(["SF", "HG"], "c")
    ax = plot.grid(desc, [0.5, 0.7, 0, 0, 0], [2, 1, 0, 0, 0])
    assert set(arrows(ax)) == {(0, 0, ">"), (0, 1, "v")}


def test_named_actions():
    for chosen in [0, 2, 1], np.tile([0, 2, 1], (30, 1)):
        ticks = (
            plot.policy(chosen, actions=["wait", "$\\no$", "go"]).figure.axes[-1].get_yticklabels()
        )
        assert [tick.get_text() for tick in ticks] == ["wait", "$\\no$", "go"]


def test_many_steps_or_two_dimensions_make_a_heat_map():
    table = np.arange(120).reshape(30, 4) % 7
    places = np.indices(table.T.shape).reshape(2, -1).T / 2
    for ax in [
        plot.policy(table),
        plot.values(table),
        *(
            plot.policy(table.T.ravel(), states)
            for states in (jaxdp.Grid((4, 30)), (4, 30), places)
        ),
    ]:
        assert not ax.lines and len(ax.figure.axes) == 2
        np.testing.assert_array_equal(ax.collections[0].get_array(), table)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda sol: plot.grid(MAP, sol, fmt="%.2f"), "fmt must be a format"),
        (lambda sol: plot.grid("..", sol), r"2 cells, but the values have shape \(6,\)"),
        (lambda sol: plot.grid((2, 3), np.zeros((3, 2))), r"shape \(3, 2\)"),
        (lambda sol: plot.grid(MAP, policy=[5] * 6), "a direction in arrows"),
        (lambda sol: plot.grid(MAP, policy=np.zeros(6)), "policy must be 6 actions"),
        (lambda sol: plot.grid(MAP, sol, arrows="nesw"), "arrows must be one of"),
        (lambda sol: plot.convergence(sol.replace(trace=None)), "solve with trace="),
        (lambda sol: plot.convergence(sol.replace(status=np.zeros(2))), "one member"),
        (lambda sol: plot.values(sol, range(4)), "a place for each of the 6 states"),
        (lambda sol: plot.values(sol, labels=["a", "b"]), "1 lines, but 2 labels"),
        (lambda sol: plot.policy(sol.probs), "integer actions"),
        (lambda sol: plot.policy(sol, actions=[0]), "beyond the end of actions"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, message, solution):
    with pytest.raises(ValueError, match=message):
        draw(solution)
    assert not plt.get_fignums()


def test_matplotlib_is_needed_only_to_draw():
    code = "import sys; sys.modules['matplotlib'] = None; import jaxdp; jaxdp.plot.values([1])"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.strip().endswith("pip install matplotlib")
