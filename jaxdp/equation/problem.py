"""One Bellman equation, and what a backup learns about a guess at its solution.

Every criterion is the same equation in values w and a constant gain g:

    w[s] + g = choose_a (R[s, a] + gamma * E w[s'])

Discounted values are v = w + g / (1 - gamma), so w stays small however near gamma is to 1. For
average reward gamma is 1 and g is the reward per step. For total reward gamma is 1 and g is 0.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import extremes, lookup, pick, scrambled, stored
from jaxdp.core.control import select, when
from jaxdp.core.rounding import in_units, serial_error
from jaxdp.core.tree import Tree, static
from jaxdp.equation.choice import as_actions, break_ties, choice_error, choose, weigh
from jaxdp.equation.graph import may_enter
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed


class Discount(Tree):
    """gamma, `delta` = 1 - gamma to full precision, and how far rounding may have moved delta."""

    gamma: Array
    delta: Array
    error: Array


class Ending(Tree):
    """How episodes end where gamma is 1; `jaxdp.equation.ending` finds it out.

    Attributes:
        stop: The reward for stopping in each state; -inf where there is no such option.
        component: A label shared by states between which moving is free. They act as one state.
            None leaves the model as it is, for the textbook's sweeps.
        doomed: The states that can't avoid going on for ever.
        cost: A cost that every step exceeds; 0 if there is none.
    """

    stop: Array
    component: Array | None
    doomed: Array
    cost: Array


class Decision(Tree):
    """A policy. With an `Ending`, state s stops if `stops[s]`, else acts as `source[s]` does."""

    policy: Array
    source: Array | None = None
    stops: Array | None = None


class Problem(Tree):
    """A Bellman equation.

    Attributes:
        reward_error: The error that R has beyond its own rounding, [S, A], in roundoffs.
        resolution: See `jaxdp.equation.detail`.
    """

    P: Transitions
    R: Array
    discount: Discount
    temperature: Array | None = None
    reward_error: Array | None = None
    ending: Ending | None = None
    is_average: bool = static(default=False)
    resolution: Array | None = None

    @property
    def is_total(self) -> Array | bool:
        """Whether the criterion is total reward. With a traced gamma, known only at run time."""
        return self.ending is not None and self.discount.delta == 0

    def q(self, future: Array, gain: Array | float = 0.0) -> Array:
        """The action values less the gain, given the expected next values."""
        q = (self.R - gain) + self.discount.gamma * future  # in this order, a tiny future counts
        return jnp.where(self.R == -jnp.inf, self.R, q)

    def level(self, gain: Array) -> Array:
        """What a gain adds to the discounted values; 0 where gamma is 1."""
        delta = self.discount.delta
        return jnp.where(delta > 0, gain / jnp.where(delta > 0, delta, 1), 0)

    def noise(self, size: Array, change: Array) -> Array:
        """The rounding error of one backup, given max|w| and max|T w - w|; inputs' own included."""
        roundoffs = (self.P.error + 7) * size + 4 * change
        roundoffs += choice_error(self.R.shape[1], self.temperature)
        if self.reward_error is not None:
            roundoffs += self.reward_error.max()
        return in_units(roundoffs)

    def drift(self, size: Array) -> Array:
        """What bounds add to the noise, since a library may sum a dense row's terms one by one."""
        return in_units(size * (serial_error(len(self.R)) if self.P.is_dense else 0))

    def follow(self, policy: Array, temperature: Array | None) -> "Problem":
        """The equation of one policy, as a problem with one action and the same values."""
        reward = weigh(self.R, policy, temperature)[:, None]
        error = None if self.reward_error is None else weigh(self.reward_error, policy)[:, None]
        if policy.ndim == 2:  # the mean of the rewards may be far smaller than they are
            sizes = jnp.where(self.R == -jnp.inf, 0, jnp.abs(self.R))
            mixing = (policy.shape[1] / 2 + 3) * weigh(sizes, policy, temperature)[:, None]
            error = mixing if error is None else error + mixing
        chain = Followed(self.P, policy)
        return self.replace(P=chain, R=reward, temperature=None, reward_error=error)


class Point(Tree):
    """A guess (w, gain) and what one backup says of it.

    Attributes:
        future: `P.expect(w)`, where that is costly; else None.
        decision: The greedy decision.
        top_value, top_policy: The best value, less the gain, and what attains it.
        residual: The decision's value, less w and the gain.
        low, high: The extremes of the best value, less w and the gain.
        bottom, top: The extremes of w.
        noise: A bound on the rounding error of each residual.
    """

    w: Array
    gain: Array
    future: Array | None
    decision: Decision
    top_value: Array
    top_policy: Array | None
    residual: Array
    low: Array
    high: Array
    bottom: Array
    top: Array
    noise: Array

    def q(self, problem: Problem) -> Array:
        """The action values at w, less the gain."""
        future = problem.P.expect(self.w) if self.future is None else self.future
        return problem.q(future, self.gain)

    def following(self, problem: Problem, decision: Decision) -> "Point":
        """The same guess, with another decision."""
        value = weigh(self.q(problem), decision.policy, problem.temperature)
        if problem.ending is not None and decision.source is not None:
            assert decision.stops is not None
            value = jnp.where(decision.stops, problem.ending.stop, lookup(value, decision.source))
        return self.replace(decision=decision, residual=value - self.w)

    def settled(self, problem: Problem, slack: Array, current: Decision | None = None) -> "Point":
        """The same guess, with ties to within `slack` left as they are, or given to the first."""
        q = self.q(problem)
        if self.top_policy is None:  # a soft maximum has no ties
            policy = choose(q, problem.temperature)[1]
            return self.following(problem, self.decision.replace(policy=policy))
        good_enough = self.top_value - slack
        actions = break_ties(
            q, good_enough, None if current is None else as_actions(current.policy)
        )
        # Computed again, q may round differently, and then even the best may not seem good enough.
        actions = jnp.where(pick(q, actions) >= good_enough, actions, self.top_policy)
        decision = self.decision.replace(policy=actions)
        if current is not None and current.source is not None:
            # Near-ties between exits must not close a loop, so these too stay as they are.
            old = self.following(problem, current.replace(policy=actions))
            keep = old.residual >= self.following(problem, decision).residual - slack
            decision = select(keep, old.decision, decision)
        return self.following(problem, decision)


def action_values(problem: Problem, v: Array, may_be_doomed: bool) -> Array:
    """R + gamma P v. A value of -inf counts only where it can be reached."""
    if not may_be_doomed:
        return problem.q(problem.P.expect(v))
    doomed = v == -jnp.inf
    q = problem.q(problem.P.expect(jnp.where(doomed, 0, v)))
    P, none = lax.stop_gradient(problem.P), jnp.zeros(q.shape, bool)
    risky = when(doomed.any(), lambda _: may_enter(P, doomed, q.dtype), none)
    return jnp.where(risky & (problem.discount.gamma > 0), -jnp.inf, q)


def back_up(problem: Problem, w: Array | None, gain: Array) -> Point:
    """Apply the Bellman operator to a guess. None stands for w = 0, which needs no pass over P."""
    # Far from any reward all actions tie, and a policy that took the same one everywhere would let
    # news travel in only one direction.
    shuffle = scrambled(len(problem.R))
    # Or XLA would hoist parts of the backup out of the loop, into arrays that cost more to read.
    problem, shuffle, w = lax.optimization_barrier((problem, shuffle, w))
    R, ending = problem.R, problem.ending
    w = w if w is None or problem.P.is_dense else stored(w)
    future = jnp.zeros_like(R) if w is None else problem.P.expect(w)
    w = jnp.zeros(len(R), R.dtype) if w is None else w
    value, policy = choose(problem.q(future, gain), problem.temperature, shuffle)
    decision, top_value = Decision(policy), value
    if ending is not None and ending.component is not None:
        value, source = _best_exit(value, ending.component)
        decision = Decision(policy, source, value <= ending.stop)
        value = jnp.maximum(value, ending.stop)
    residual = value - w

    watched = [residual, w]
    if ending is not None and ending.component is None:
        watched = [jnp.where(ending.doomed, 0, x) for x in watched]
    low, high, bottom, top = extremes(*watched)
    noise = problem.noise(jnp.maximum(-bottom, top), jnp.maximum(-low, high) + abs(gain))
    top_policy = policy if problem.temperature is None else None
    kept = future if problem.P.is_costly else None
    return Point(
        w, gain, kept, decision, top_value, top_policy, residual, low, high, bottom, top, noise
    )


def level_within(problem: Problem, w: Array) -> Array:
    """w with one value for all the states of each component."""
    if problem.ending is None or problem.ending.component is None:
        return w
    return lookup(w, problem.ending.component)


def _best_exit(value: Array, component: Array) -> tuple[Array, Array]:
    """The best value in each state's component, and the first state that has it."""
    S = len(value)
    states = jnp.arange(S, dtype=jnp.int32)

    def merge(_: tuple[Array, Array]) -> tuple[Array, Array]:
        top = lookup(jax.ops.segment_max(value, component, S), component)
        candidates = jnp.where(value < top, S, states)
        return top, lookup(jax.ops.segment_min(candidates, component, S), component)

    return when((component != states).any(), merge, (value, states))
