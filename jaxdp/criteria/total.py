"""Total reward: turning a model into one whose Bellman equation has a single solution.

At gamma 1 a zero residual proves nothing, because a loop that pays nothing supports any value.
So each set of states that such loops connect acts as one state, which may stop for 0; a terminal
state is the smallest such set. States that can't be sure to reach one are improper, and worth -inf
once the certificate has shown that every other loop costs. To that end they too may stop.

A traced gamma may turn out to be less than 1. The graph is then left alone.
"""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import default_tolerance
from jaxdp.core.status import Status, status_if
from jaxdp.criteria.criterion import GUESSED_HORIZON, Criterion, ErrorBound, FixedPoint
from jaxdp.criteria.discounted import macqueen
from jaxdp.graph.episodes import EndComponents, absorbing, decompose
from jaxdp.graph.reachability import approach, closed_part, may_enter
from jaxdp.methods.method import Method, Start
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.optimal_stopping import StoppingOperator, exits
from jaxdp.operators.policy import DecisionRule, as_probs, likely, resting
from jaxdp.xla.arrays import lookup
from jaxdp.xla.control import select, when
from jaxdp.xla.reductions import anywhere, best, extremes, first_true


class Total(Criterion[StoppingOperator]):
    """E sum_t r_t. `graph` is there once the model has been reduced."""

    graph: EndComponents = None  # type: ignore[assignment]
    often_needs_certificate: ClassVar[bool] = True
    may_dawdle: ClassVar[bool] = True

    def operator(self, operator: BellmanOperator, policy: Array | None) -> BellmanOperator:
        temperature = operator.selection.temperature
        if policy is None or temperature is None:
            return super().operator(operator, policy)
        # An episode that has ended earns no entropy.
        ended = absorbing(*lax.stop_gradient((operator.P, operator.R))) & operator.discount.is_one
        temperature = jnp.where(ended, 0, temperature)
        return operator.replace(
            selection=operator.selection.replace(temperature=temperature)
        ).follow(policy)

    def reduce(self, operator: BellmanOperator, needed: Array) -> tuple[Self, StoppingOperator]:
        """Without free loops, and without needless risks of never ending."""
        loops_are_free = not operator.selection.is_stochastic  # or else they earn entropy
        graph = decompose(operator.P, operator.R, loops_are_free, needed & operator.discount.is_one)
        R = jnp.where(graph.free | (graph.risky & ~graph.improper[:, None]), -jnp.inf, operator.R)
        _, highest = extremes(operator.selection(R)[0])
        reduced = StoppingOperator(
            **vars(operator.replace(R=R)),
            stop=jnp.where(graph.may_stop, 0, -jnp.inf).astype(R.dtype),
            component=graph.component,
            ignored=jnp.zeros(len(R), bool),
            least_cost=-highest,
            margin=jnp.zeros_like(highest),
        )
        return self.replace(graph=graph), reduced

    def adapt(
        self, given: BellmanOperator, reduced: StoppingOperator, method: Method, start: Start
    ) -> tuple[StoppingOperator, Start]:
        if method.only_sweeps:
            operator = self._unreduced(given, reduced)
            w = None if start.w is None else jnp.where(operator.stop == 0, 0, start.w)
            if start.rule is None:
                return operator, Start(w)
            policy = resting(start.rule.policy, operator.R, operator.stop == 0)
            return operator, Start(w, self._rule(policy, operator))
        w = None if start.w is None else reduced.project(start.w)
        if method.is_textbook:
            return reduced, Start(w, self._repaired(reduced, Start(w, start.rule)))
        if w is None:
            return reduced, Start(None, self.safe_rule(reduced))
        return reduced, Start(w)

    def safe_rule(self, operator: StoppingOperator) -> DecisionRule:
        policy = jnp.where(operator.discount.is_one, self.graph.way_out, best(operator.R)[1])
        return self._rule(policy, operator)

    def lowest_values(self, operator: StoppingOperator) -> Array:
        """A step that may end the episode may cost, as if it paid for a pit on ending."""
        R, allowed = operator.R, operator.R > -jnp.inf
        ending = operator.P.expect((~allowed.any(1)).astype(R.dtype))
        pit = jnp.where(allowed & (R < 0), R / ending, 0).min() * (1 + default_tolerance(R.dtype))
        applies = operator.discount.is_one & anywhere((R == 0) & (ending == 0))
        return jnp.where(applies, jnp.maximum(pit, operator.stop), -jnp.inf)

    def _unreduced(self, given: BellmanOperator, reduced: StoppingOperator) -> StoppingOperator:
        """The model as it is, for the textbook's iterates. The certificate corrects the last."""
        graph, R = self.graph, given.R
        ends = absorbing(given.P, R) & given.discount.is_one
        if given.selection.is_stochastic:  # with one action, an end earns no entropy
            R = jnp.where(ends[:, None] & (as_probs(first_true(graph.free), R) == 0), -jnp.inf, R)
        is_reduced = ~anywhere(graph.may_stop & ~ends)
        return reduced.replace(
            R=R,
            stop=jnp.where(ends, reduced.stop, -jnp.inf),
            component=jnp.arange(len(R), dtype=jnp.int32),
            ignored=graph.improper,
            least_cost=jnp.where(is_reduced, reduced.least_cost, 0),
            margin=jnp.full_like(reduced.margin, -jnp.inf),  # not even a residual of 0 is proof
        )

    def _rule(self, policy: Array, operator: StoppingOperator) -> DecisionRule:
        """The rule that follows a policy, and stops wherever it may."""
        return DecisionRule(
            policy, operator.stop > -jnp.inf, jnp.arange(len(policy), dtype=jnp.int32)
        )

    def _repaired(self, operator: StoppingOperator, start: Start) -> DecisionRule:
        """The first policy, with a way out for each state from which it would never stop."""
        R, wish, way_out = operator.R, start.rule, self.graph.way_out
        if wish is None:
            w = jnp.zeros_like(operator.stop) if start.w is None else start.w
            wish = operator.greedy(
                operator.backup(Values(w, jnp.zeros((), R.dtype)), jnp.bool_(False))
            )
        taken = (as_probs(wish.policy, R) > 0) & operator.discount.is_one
        usable = taken & ~(taken & (R == -jnp.inf)).any(1, keepdims=True)
        keep = approach(operator.P, usable, self.graph.may_stop, R.dtype)[0] | operator.has_gain
        if wish.policy.ndim == 2:
            keep, way_out = keep[:, None], as_probs(way_out, R)
        return self._rule(jnp.where(keep, wish.policy, way_out), operator)

    def bound(self, operator: StoppingOperator, backup: Backup) -> ErrorBound:
        """If every step costs c, an episode from a state worth v lasts at most |v| / c steps."""
        residual, size, cost = backup.residual_norm, backup.w_norm, operator.least_cost
        per_step = residual + backup.rounding_error
        worst = per_step + operator.summation_error(size)
        # Each step gains the cost less twice the residual, which had better be half the cost; the
        # last step and the stop add two more.
        is_known, horizon = cost > 4 * worst, size / (cost - 2 * worst) + 2
        proven = jnp.where(is_known, worst * horizon, jnp.inf)
        expected = per_step * jnp.where(is_known, horizon, GUESSED_HORIZON)
        # Within its margin, a solution of the error's equation is a bound as it stands.
        proven, expected = (jnp.where(worst <= operator.margin, 0, x) for x in (proven, expected))
        horizon, least = jnp.where(is_known, horizon, jnp.inf), jnp.zeros_like(size)
        total = ErrorBound(backup.v.gain, proven, expected, residual, size, least, horizon)
        return select(operator.discount.is_one, total, macqueen(operator, backup))

    def diagnose(
        self,
        operator: StoppingOperator,
        backup: Backup,
        improvement: Improvement,
        needed: Array,
        most_passes: Array,
    ) -> Array:
        """A closed set with no negative residual, in which some step pays, is unbounded."""
        (rule, residual), R = improvement, operator.R
        stops, source = exits(rule)
        needed &= operator.discount.is_one

        def search(_: Array) -> Array:
            policy = likely(rule.policy)
            chain = operator.P.restrict(policy)

            def leaks(outside: Array) -> Array:
                return lookup(may_enter(chain, outside, R.dtype)[:, 0], source)

            pays = lookup(operator.selection.mean(R, policy), source) > 0
            # In the unreduced model, a free loop is as good as a stop.
            rests = stops | (self.graph.may_stop & (operator.stop == -jnp.inf))
            error = operator.own_rounding(backup)
            candidates = needed & ~rests & (residual >= -error)
            loop = closed_part(leaks, candidates, pays, most_passes)
            return status_if(loop & pays, Status.UNBOUNDED)

        return when(needed, search, jnp.int32(Status.CONVERGED))

    def believes(self, operator: StoppingOperator, status: Array) -> Array:
        return (status != Status.UNBOUNDED) | (operator.least_cost < 0)

    def with_margin(
        self, equation: StoppingOperator, v: Values, side: Array, margin: Array, tol: Array
    ) -> tuple[StoppingOperator, Array]:
        """Each step pays the margin on the upper side, and costs it on the lower.

        Solved to within that, the upper side proves that every loop costs, and the lower one that
        its policy ends and earns its value.
        """
        is_one = equation.discount.is_one
        margin = jnp.where(is_one, margin, 0)
        equation = equation.replace(
            R=equation.R + side * margin,
            stop=equation.stop - v.w + side * margin,
            least_cost=jnp.zeros_like(margin),
            margin=margin,
        )
        # This tolerance makes `bound` ask for a residual of half the margin.
        return equation, jnp.where(is_one, margin / 2 * GUESSED_HORIZON, tol)

    def restore(
        self, given: BellmanOperator, v: Values, q: Array, rule: DecisionRule, converged: Array
    ) -> FixedPoint:
        graph, (stops, _) = self.graph, exits(rule)
        v = v._replace(w=jnp.where(stops & converged, 0, v.w))
        q = jnp.where(graph.risky & converged, -jnp.inf, q)
        rule = DecisionRule(self._steered(given, rule), stops | graph.improper)
        return super().restore(given, v, q, rule, converged)._replace(improper=graph.improper)

    def _steered(self, given: BellmanOperator, rule: DecisionRule) -> Array:
        """Actions that carry out a rule: within a component, make for the state that leaves it."""
        graph, R, (stops, source) = self.graph, given.R, exits(rule)
        leaves = (source == jnp.arange(len(R), dtype=jnp.int32)) & ~stops
        _, inner = approach(given.P, graph.free & ~stops[:, None], leaves, R.dtype)
        idle = first_true(jnp.where(graph.improper[:, None], R != -jnp.inf, graph.free))
        return jnp.where(stops, idle, jnp.where(leaves, rule.policy, inner))
