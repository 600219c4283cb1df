"""Total reward: turning a model into one whose Bellman equation has a single solution.

At gamma 1 a zero residual proves nothing, because a loop that pays nothing supports any value.
So each set of states that such loops connect acts as one state, which may stop for 0; a terminal
state is the smallest such set. States that can't be sure to reach one are improper, and worth -inf
once the certificate has shown that every other loop costs. To that end they too may stop.

A traced gamma may turn out to be less than 1. The graph is then left alone. Where only some pairs
are discounted, those count as ending the episode with the chance that their discount lacks of 1.
"""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import default_tolerance
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.core.tree import static
from jaxdp.criteria.criterion import GUESSED_HORIZON, Criterion, ErrorBound, FixedPoint
from jaxdp.criteria.discounted import macqueen
from jaxdp.graph.episodes import EndComponents, absorbing, decompose, presume
from jaxdp.graph.reachability import Graph, closed_part, may_enter
from jaxdp.methods.method import Method, Start
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.optimal_stopping import StoppingOperator, exits
from jaxdp.operators.policy import DecisionRule, as_probs, likely, resting
from jaxdp.xla.arrays import lookup, pick
from jaxdp.xla.control import select, when
from jaxdp.xla.reductions import anywhere, best, extremes, first_true


class Total(Criterion[StoppingOperator]):
    """E sum_t r_t

    Attributes:
        graph: It is there once the model has been reduced, unless it was known before.
        ends: If given, an episode must reach one of these states: no free loop will do.
        worth: What stopping pays.
        may_discount: Whether gamma may be below 1 though there are `ends`, which then have no part.
    """

    graph: EndComponents = None  # type: ignore[assignment]
    ends: Array | None = None
    worth: Array | None = None
    may_discount: bool = static(default=False)
    searches: ClassVar[bool] = True
    often_needs_certificate: ClassVar[bool] = True
    may_dawdle: ClassVar[bool] = True

    def operator(self, operator: BellmanOperator, policy: Array | None) -> BellmanOperator:
        temperature = operator.selection.temperature
        if policy is None or temperature is None:
            return super().operator(operator, policy)
        # An episode that has ended earns no entropy.
        ended = absorbing(*lax.stop_gradient((operator.P, operator.R))) & operator.discount.is_one
        ended &= _undiscounted(operator).all(1)
        temperature = jnp.where(ended, 0, temperature)
        return operator.replace(
            selection=operator.selection.replace(temperature=temperature)
        ).follow(policy)

    def check(self, operator: BellmanOperator) -> Array:
        discount = operator.discount
        status = status_if(
            ~discount.is_one & (self.must_end and not self.may_discount), Status.BAD_GAMMA
        )
        return first_failure(status, status_if(discount.is_unforeseen, Status.TRACED_GAMMA_ONE))

    def reduce(self, operator: BellmanOperator, needed: Array) -> tuple[Self, StoppingOperator]:
        """Without free loops, and without needless risks of never ending."""
        needed &= operator.discount.is_one
        free, allowed = self._free(operator) & needed, (operator.R != -jnp.inf) & needed
        exits, gamma = operator.discount.exits, None
        if exits is not None and not self.must_end:  # a gamma may be 1 only by its rounding
            gamma = jnp.where(exits, jnp.minimum(operator.discount.gamma, 0.5), 1)
        graph = self.graph or decompose(self._moves(operator), free, allowed, self.ends, gamma)
        return self._reduced(operator, graph)

    def presume(self, operator: BellmanOperator) -> tuple[Self, StoppingOperator]:
        free = self._free(operator) & operator.discount.is_one
        graph = self.graph or presume(self._moves(operator), free, self.ends)
        return self._reduced(operator, graph)

    def is_as_presumed(self) -> Array:
        graph = self.graph
        return ~anywhere(
            graph.improper | (graph.component != jnp.arange(len(graph.component), dtype=jnp.int32))
        )

    def has_traps(self) -> Array:
        return anywhere(self.graph.improper)

    def _moves(self, operator: BellmanOperator) -> Graph:
        return Graph(operator.P, self.listing, operator.R.dtype)

    def _free(self, operator: BellmanOperator) -> Array:
        """The pairs that pay nothing. Under a soft maximum only an end earns no entropy."""
        P, R, expectation = operator.P, operator.R, operator.expectation
        return (
            (R == 0)
            & expectation.is_sure()
            & (operator.discount.exits is None or operator.discount.leak == 0)
            & (not operator.selection.is_stochastic or absorbing(P, R)[:, None])
        )

    @property
    def must_end(self) -> bool:
        """Whether only `ends` may stop."""
        return self.ends is not None

    @property
    def _worth(self) -> Array | float:
        return 0.0 if self.worth is None else self.worth

    def _reduced(
        self, operator: BellmanOperator, graph: EndComponents
    ) -> tuple[Self, StoppingOperator]:
        # An improper state's loops must be shown to cost, unless no loop is allowed anyway.
        is_needless = graph.risky if self.must_end else graph.risky & ~graph.improper[:, None]
        R = jnp.where(graph.free | is_needless, -jnp.inf, operator.R)
        _, highest = extremes(operator.selection(R)[0])
        # With growth or a measure of risk, what steps cost doesn't bound how many there are.
        is_telling = ~operator.discount.grows & operator.expectation.is_linear
        reduced = StoppingOperator(
            **vars(operator.replace(R=R)),
            stop=jnp.where(graph.may_stop, self._worth, -jnp.inf).astype(R.dtype),
            component=graph.component,
            ignored=jnp.zeros(len(R), bool),
            least_cost=jnp.where(is_telling, -highest, -abs(highest)),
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
            return reduced, Start(None, self._first_rule(reduced))
        return reduced, Start(w)

    def _first_rule(self, operator: StoppingOperator) -> DecisionRule:
        """Where nothing costs, go on: among states that stop, news moves one step an iteration."""
        safe, (top, greedy) = self.safe_rule(operator), best(operator.R)
        policy = jnp.where(pick(operator.R, safe.policy) < top, greedy, safe.policy)
        never_stops = operator.replace(stop=jnp.full_like(operator.stop, -jnp.inf))
        costs = anywhere((operator.R < 0) & (operator.R > -jnp.inf))
        return select(costs, safe, never_stops.decide(top, policy)[1])

    def safe_rule(self, operator: StoppingOperator) -> DecisionRule:
        steps, way_out = self.graph.way_out
        policy = jnp.where(operator.discount.is_one, way_out, best(operator.R)[1])
        rule = self._rule(policy, operator)
        if not self.must_end:
            return rule
        # A component that may not stop is left by its state nearest to the end.
        return rule.replace(
            source=operator.decide(-steps.astype(operator.R.dtype), policy)[1].source
        )

    def lowest_values(self, operator: StoppingOperator) -> Array:
        """A step that may end the episode may cost, as if it paid for a pit on ending."""
        R, allowed = operator.R, operator.R > -jnp.inf
        ending = operator.P.expect((~allowed.any(1) & (operator.stop > -jnp.inf)).astype(R.dtype))
        pit = jnp.where(allowed & (R < 0), R / ending, 0).min() * (1 + default_tolerance(R.dtype))
        pit = pit if self.worth is None else jnp.minimum(pit, self.worth.min())
        applies = operator.discount.is_one & anywhere((R == 0) & (ending == 0))
        return jnp.where(applies, jnp.maximum(pit, operator.stop), -jnp.inf)

    def _unreduced(self, given: BellmanOperator, reduced: StoppingOperator) -> StoppingOperator:
        """The model as it is, for the textbook's iterates. The certificate corrects the last."""
        graph, R = self.graph, given.R
        ends = absorbing(given.P, R) & given.discount.is_one & graph.rests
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
        R, wish, way_out = operator.R, start.rule, self.graph.way_out.actions
        if wish is None:
            w = jnp.zeros_like(operator.stop) if start.w is None else start.w
            wish = operator.greedy(
                operator.backup(Values(w, jnp.zeros((), R.dtype)), jnp.bool_(False))
            )
        taken = (as_probs(wish.policy, R) > 0) & operator.discount.is_one
        usable = taken & ~(taken & (R == -jnp.inf)).any(1, keepdims=True)
        ends = self.graph.may_stop | (usable & ~_undiscounted(operator)).any(1)
        keep = self._moves(operator).approach(usable, ends).reaches | operator.has_gain
        if wish.policy.ndim == 2:
            keep, way_out = keep[:, None], as_probs(way_out, R)
        return self._rule(jnp.where(keep, wish.policy, way_out), operator)

    def bound(self, operator: StoppingOperator, backup: Backup) -> ErrorBound:
        """If every step costs c, an episode from a state worth v lasts at most |v| / c steps."""
        residual, size, cost = backup.residual_norm, backup.w_norm, operator.least_cost
        per_step = residual + backup.rounding_error + operator.discount.error * size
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
        if not operator.expectation.is_linear:  # the worst case may avoid the step that pays
            return jnp.int32(Status.CONVERGED)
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
            candidates &= operator.discount_of(rule.replace(policy=policy)).leak <= 0
            loop = closed_part(leaks, candidates, pays, most_passes)
            return status_if(loop & pays, Status.UNBOUNDED)

        return when(needed, search, jnp.int32(Status.CONVERGED))

    def believes(self, operator: StoppingOperator, status: Array) -> Array:
        may_pay = operator.least_cost < 0
        if operator.discount.exits is not None:
            may_pay &= anywhere((operator.R > 0) & _undiscounted(operator))
        return (status != Status.UNBOUNDED) | may_pay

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
        v = v._replace(w=jnp.where(stops & converged, self._worth, v.w))
        q = jnp.where(graph.risky & converged, -jnp.inf, q)
        rule = DecisionRule(self._steered(given, rule), stops | graph.improper)
        return super().restore(given, v, q, rule, converged)._replace(improper=graph.improper)

    def _steered(self, given: BellmanOperator, rule: DecisionRule) -> Array:
        """Actions that carry out a rule: within a component, make for the state that leaves it."""
        graph, R, (stops, source) = self.graph, given.R, exits(rule)
        leaves = (source == jnp.arange(len(R), dtype=jnp.int32)) & ~stops
        _, inner = self._moves(given).approach(graph.free & ~stops[:, None], leaves)
        idle = first_true(jnp.where(graph.improper[:, None], R != -jnp.inf, graph.free))
        return jnp.where(stops, idle, jnp.where(leaves, rule.policy, inner))


def _undiscounted(operator: BellmanOperator) -> Array:
    """Which pairs are, given that some are."""
    exits = operator.discount.exits
    return jnp.ones((len(operator.R), 1), bool) if exits is None else ~exits
