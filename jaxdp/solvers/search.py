"""Finding and certifying a solution: everything that has no derivative."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.arrays import magnitude
from jaxdp.core.batching import in_chunks
from jaxdp.core.kernel import is_tiny
from jaxdp.core.rounding import roundoff
from jaxdp.core.status import Status
from jaxdp.core.tree import Tree, static
from jaxdp.equation.bounds import enclose
from jaxdp.equation.choice import as_actions
from jaxdp.equation.detail import resolution
from jaxdp.equation.ending import Layout, reduced, steered, sure_to_stop, survey, unreduced
from jaxdp.equation.problem import Problem, back_up, level_within
from jaxdp.solvers.certificate import Answer, first_answer, is_rough, sharpen, verdict
from jaxdp.solvers.derivative import Root, Values
from jaxdp.solvers.loop import Run, first_point, iterate
from jaxdp.solvers.method import Method
from jaxdp.solvers.solution import Trace
from jaxdp.solvers.stopping import Limits

TINY_ENTRIES = 1 << 17


class Task(Tree):
    """A problem, how to solve it, and the `status` of its input.

    Attributes:
        total: Whether gamma may be 1.
        thorough: Whether to `sharpen` an answer that needs it.
    """

    problem: Problem
    method: Method
    v0: Array | None
    policy0: Array | None
    limits: Limits
    status: Array
    strict: Array
    total: bool = static()
    thorough: bool = static()


class Found(NamedTuple):
    """The outcome. Unless it is `shown`, the root holds zeros; `doomed` states are worth -inf."""

    root: Root
    doomed: Array | None
    bound: Array
    loss: Array
    status: Array
    shown: Array
    rough: Array
    iterations: Array
    trace: Trace | None


def search(task: Task) -> Found:
    """Carry out a task."""
    if task.limits.progress:  # a bar follows the whole batch
        return _search(task)
    P, R = task.problem.P, task.problem.R
    tiny = is_tiny(len(R)) and R.size * P.width <= TINY_ENTRIES and not task.total
    own_chain = P.is_dense and R.shape[1] == 1
    workspace = R.dtype.itemsize * len(R) * (2 * R.shape[1] + 16 + own_chain * len(R))
    return in_chunks(_search, workspace, shares=True, tiny=tiny)(task)


@jax.jit
def _search(task: Task) -> Found:
    problem = task.problem.replace(P=task.problem.P.compact())
    if not problem.is_average:
        finest = resolution(problem.R)
        problem = problem.replace(resolution=finest)
        negligible = jnp.where(finest < jnp.inf, roundoff(finest.dtype) * finest, 0)
        task = task.replace(
            limits=task.limits.replace(least_size=task.limits.least_size + negligible)
        )
    if task.total:
        return _search_episodes(problem, task)
    run, trace = _run(problem, task)
    return _found(problem, task, _certified(problem, task, run), run.standing.iterations, trace)


def _run(problem: Problem, task: Task) -> tuple[Run, Trace | None]:
    point = first_point(problem, task.method, task.v0, task.policy0)
    return iterate(problem, task.method, point, task.limits, task.status)


def _certified(problem: Problem, task: Task, run: Run) -> Answer:
    answer = first_answer(problem, task.method, run, task.policy0)
    return sharpen(problem, answer, task.limits) if task.thorough else answer


def _search_episodes(given: Problem, task: Task) -> Found:
    """Total reward: solve the reduced problem, and turn its answer into one for the model."""
    method = task.method
    layout = survey(given, (given.discount.delta == 0) & (task.status == 0))
    problem = reduced(given, layout)
    if method.only_sweeps:
        # The textbook's iterates are those of the model as it is. Its last one starts the proof.
        run, trace = _run(unreduced(given, problem, layout), task)
        last = run.point
        point = back_up(problem, level_within(problem, last.w), last.gain)
        run = run._replace(point=point, enclosure=enclose(problem, point))
        answer = _certified(problem, task, run)
        w = jnp.where(run.standing.status == 0, answer.w, last.w)
        answer = answer._replace(w=w, future=None, bound=answer.bound + magnitude(w - answer.w))
    else:
        point = first_point(problem, method, task.v0, task.policy0)
        if method.is_textbook or task.v0 is None:
            decision = sure_to_stop(problem, layout, point.decision, repair=method.is_textbook)
            point = point.following(problem, decision)
        run, trace = iterate(problem, method, point, task.limits, task.status)
        answer = _certified(problem, task, run)
    return _found(given, task, answer, run.standing.iterations, trace, layout)


def _found(
    problem: Problem,
    task: Task,
    answer: Answer,
    iterations: Array,
    trace: Trace | None,
    layout: Layout | None = None,
) -> Found:
    status, decision, w = verdict(problem, answer, task.limits), answer.decision, answer.w
    ok = status == 0
    has_iterate = (status <= Status.GAIN_VARIES) & (status != Status.OVERFLOW)
    bounded = has_iterate & (status != Status.UNBOUNDED)
    q = problem.q(problem.P.expect(w) if answer.future is None else answer.future, answer.gain)
    if problem.is_average:
        w, q = w - w[0], q - w[0]
    actions, stops, doomed = as_actions(decision.policy), None, None
    if layout is not None:
        assert decision.stops is not None
        # Only the certificate shows that the doomed states' loops all cost.
        doomed, bounded = layout.doomed & ok, bounded & (ok | ~layout.doomed.any())
        actions, stops = steered(problem, layout, decision), decision.stops | layout.doomed
        w, q = jnp.where(decision.stops & ok, 0, w), jnp.where(layout.risky & ok, -jnp.inf, q)

    shown = ok | (has_iterate & ~task.strict)
    values = Values(w, problem.level(answer.gain), answer.gain * problem.is_average, q)
    root = Root(jax.tree.map(lambda x: jnp.where(shown, x, 0), values), actions, stops, ok)
    bound, loss = (jnp.where(bounded & (x >= 0), x, jnp.inf) for x in (answer.bound, answer.loss))
    rough = is_rough(answer, task.limits) & (not task.thorough)
    return Found(root, doomed, bound, loss, status, shown, rough, iterations, trace)
