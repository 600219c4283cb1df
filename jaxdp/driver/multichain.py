"""Average reward with a gain for each state.

Every policy ends up in an end component, and there can earn that component's best gain. So first
those are found. Then the choice among them is a problem of total reward, in which nothing pays but
stopping in a component, for its gain.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import Horizon, default_tolerance
from jaxdp.core.status import first_failure, is_among, status_of
from jaxdp.criteria.classes import AnchoredOperator
from jaxdp.criteria.criterion import Root
from jaxdp.criteria.total import Total
from jaxdp.driver.class_gains import Within, solve_classes
from jaxdp.driver.derivative import differentiable, solve_linear
from jaxdp.driver.problem import Problem, Settings, Step
from jaxdp.driver.report import BOUNDED, Outcome
from jaxdp.driver.solution import Solution
from jaxdp.driver.solve import search
from jaxdp.graph.episodes import EndComponents, decompose
from jaxdp.graph.reachability import Graph
from jaxdp.model.listing import Listing
from jaxdp.model.wrappers import Absorbing
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.arrays import lookup
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.calculus import nan_derivatives, spoiled, with_derivative_of
from jaxdp.xla.reductions import magnitude

TIED_SHARE = 1 / 8  # of the default tolerance: gains that differ by more never tie


@jax.jit
def solve_multichain(problem: Problem) -> Solution:
    """The solution. A failure is reported in its status."""
    status = first_failure(problem.model.status, status_of(problem.checks()))
    problem = problem.replace(criterion=Total()).in_effect().in_order()
    given = problem.parameters.operator(problem.model, problem.policy)
    discount, settings = given.discount, problem.settings.in_units_of(given.discount)
    operator = given if problem.policy is None else given.follow(problem.policy)

    find = in_chunks(_search, operator.workspace, rereads=True)
    inputs = lax.stop_gradient((problem.listing(discount), operator, settings, status))
    graph, within, choice = find(*inputs)
    status = first_failure(within.status, choice.status)
    rule, gain = _rule(graph, within, choice), choice.fixed_point.root.w
    gain, v = _gain_and_bias(operator, graph, within.w, rule, gain, status == 0)

    bound = choice.error_bound + magnitude(within.errors)
    loss = choice.loss_bound + bound + 4 * magnitude(within.errors)
    q, policy, mixed = given.q(given.expect(v), discount.charge(gain[:, None])), rule.policy, None
    if problem.policy is None:  # no bias makes up for a lower gain
        q = jnp.where(given.expect(gain) < gain[:, None] - loss - 2 * bound, -jnp.inf, q)
    else:
        (_, policy, mixed), loss = given.selection.choose(q), loss + jnp.inf

    gain, bound, loss = map(discount.per_time, (gain, bound, loss))
    is_valid = (status == 0) | (is_among(status, *BOUNDED) & ~jnp.asarray(settings.strict))
    v, q, gain, mixed = spoiled((v - v[0], q - v[0], gain, mixed), is_valid)
    policy, iterations = jnp.where(is_valid, policy, -1), within.iterations + choice.iterations
    return Solution(v, q, policy, bound, loss, status, iterations, gain=gain, mixed=mixed)


@jax.jit
def _search(
    listing: Listing | None, operator: BellmanOperator, settings: Settings, status: Array
) -> tuple[EndComponents, Within, Outcome]:
    """Everything that has no derivative: the components, their gains, and the choice of one."""
    operator = operator.compact()
    allowed = (operator.R != -jnp.inf) & (status == 0)
    graph = decompose(Graph(operator.P, listing, operator.R.dtype), allowed, allowed, None)

    settings = settings.replace(tol=settings.tol / 2, strict=False)
    inside = _inside(operator, graph, graph.rests)
    within = solve_classes(inside, settings.replace(steps=Step.ITERATE), status)

    choice = search(
        Total(listing, graph, worth=inside.gains(within.w)),
        operator.replace(R=jnp.where(operator.R == -jnp.inf, operator.R, 0), reward_error=None),
        settings.replace(steps=settings.steps & ~Step.SWEEP_REDUCED),
        jnp.where(is_among(within.status, *BOUNDED), 0, within.status),
    )
    return graph, within, choice


def _inside(operator: BellmanOperator, graph: EndComponents, kept: Array) -> AnchoredOperator:
    """The model in which the `kept` components can't be left. Other states stay put, for 0."""
    states, actions = (jnp.arange(n, dtype=jnp.int32) for n in operator.R.shape)
    idle = jnp.where(actions == 0, 0, -jnp.inf).astype(operator.R.dtype)[None]
    inside = operator.replace(
        P=Absorbing(operator.P, ~kept),
        R=jnp.where(kept[:, None], jnp.where(graph.free, operator.R, -jnp.inf), idle),
        discount=operator.discount.replace(horizon=Horizon.LONG),
    )
    return AnchoredOperator(**vars(inside), anchor=jnp.where(kept, graph.component, states))


def _rule(graph: EndComponents, within: Within, choice: Outcome) -> DecisionRule:
    """The policy, and where it stays for good. It leaves only for a gain that is surely higher."""
    root, rule, _ = choice.fixed_point
    slack = TIED_SHARE * default_tolerance(root.w.dtype) * abs(root.w)
    is_as_good = lookup(within.w, graph.component) + jnp.minimum(2 * within.errors, slack) >= root.w
    assert rule.stops is not None
    stops = graph.rests & (rule.stops | is_as_good)
    return DecisionRule(jnp.where(stops, within.policy, rule.policy), stops)


def _gain_and_bias(
    operator: BellmanOperator,
    graph: EndComponents,
    w: Array,
    rule: DecisionRule,
    gain: Array,
    ok: Array,
) -> tuple[Array, Array]:
    """The gain that was found, with the derivatives of the rule's own; and the rule's bias."""
    stops, zero = rule.stops, jnp.zeros((), gain.dtype)
    assert stops is not None
    inside, w = _inside(operator, graph, stops), jnp.where(stops, w, 0)
    harmless = jnp.where(ok, w, 0)
    root = Root(harmless, zero, zero, lax.stop_gradient(inside.q(inside.expect(harmless))))
    root = differentiable(inside, root, DecisionRule(jnp.where(stops, rule.policy, 0)), ok)
    w = with_derivative_of(w, root.w)

    chain, system = operator.chain(rule, w), lax.stop_gradient(operator).linear_system(rule, w)
    _, apply = jax.linearize(lambda x: x - jnp.where(stops, 0, chain.expect(x)[:, 0]), 0 * gain)

    def until_stopping(b: Array) -> Array:
        """The total of b, the last state's included."""
        return solve_linear(apply, system, b, ok, False)

    own = inside.gains(w)
    gain = nan_derivatives(with_derivative_of(gain, until_stopping(own)), ok)
    excess = operator.rewards(rule) - operator.discount_of(rule).charge(gain)
    return gain, until_stopping(jnp.where(stops, w - own, excess))
