"""The chance of reaching a goal: total reward, where the graph doesn't already settle it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdp.core.inputs import count, switch
from jaxdp.core.tree import Tree, static
from jaxdp.criteria.criterion import Root
from jaxdp.driver.derivative import differentiable
from jaxdp.driver.solution import Solution
from jaxdp.graph.certainty import Certain, certain, certain_within
from jaxdp.graph.reachability import Graph
from jaxdp.methods.inexact import InexactPolicyIteration
from jaxdp.model.arguments import as_states
from jaxdp.model.checked import Model
from jaxdp.model.mdp import MDP
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import DecisionRule, as_probs
from jaxdp.solvers.arguments import model_of
from jaxdp.solvers.finite import induct
from jaxdp.solvers.infinite import carried_out, posed
from jaxdp.solvers.stages import Stages
from jaxdp.xla.calculus import with_derivative_of

States = ArrayLike | Sequence[int] | set[int]


def reach(
    mdp: MDP,
    goal: States,
    *,
    avoid: States | None = None,
    minimize: bool = False,
    horizon: int | None = None,
    first_only: bool = False,
    tol: ArrayLike | None = None,
) -> Solution:
    """`.v` is the best chance of entering `goal` before `avoid`, and `.policy` attains it.

    Rewards count only where they forbid an action, and discounts and durations not at all. Chances
    of 0 and 1 are exact.

    >>> coin = jaxdp.MDP([[[0, 0.5, 0.5]], [[0, 1, 0]], [[0, 0, 1]]], [0, 0, 0])
    >>> jaxdp.reach(coin, [1]).v.tolist()
    [0.5, 1.0, 0.0]

    Args:
        mdp: One model.
        goal, avoid: Bool `[S]`, or state numbers. A state in both is a goal. Other terminal states
            and dead ends are as those in `avoid`.
        minimize: Find the least chance instead.
        horizon: The most steps to take. As in `backward_induction`, `.v` is then `[T + 1, S]` and
            `.policy` is `[T, S]`.
        first_only: With a horizon, return step 0 alone.
        tol: The `error_bound` to reach, without a horizon. By default each chance is within about
            sqrt(eps) of itself.
    """
    model, S = model_of(mdp), mdp.num_states
    avoid = None if avoid is None else as_states(avoid, S, "avoid")
    question = Question(model, as_states(goal, S, "goal"), avoid, switch(minimize, "minimize"))
    if horizon is None:
        if first_only:
            raise ValueError("first_only needs a horizon; without one, every step is alike")
        rest, known = _unsettled(question)
        rest = rest.replace(stored=lax.stop_gradient(model.stored), order=model.order)
        found = carried_out(posed(InexactPolicyIteration(), rest, 1.0, {"tol": tol}))
        return _chances(question, known, found)
    if tol is not None:
        raise ValueError("a finite horizon is solved to rounding, and takes no tol")
    steps = count(horizon, "horizon", 0)
    stages = Stages(_timed(question).replace(stored=model.stored), None, None, None, None, steps)
    found = induct(stages, Parameters.of(1.0, None), None, bool(first_only), False)
    return _timed_chances(question, steps, found)


class Question(Tree):
    """One call of `reach`."""

    model: Model
    goal: Array
    avoid: Array | None
    minimize: bool = static()

    @property
    def ends(self) -> Array:
        """The states in which the outcome is decided."""
        flags = [x for x in (self.goal, self.avoid, self.model.idle) if x is not None]
        return functools.reduce(jnp.logical_or, flags)

    def paying(self, ends: Array, wins: Array, prize: float) -> Model:
        """The model that stops at `ends`, and pays nothing but a prize at those that are `wins`."""
        # A reward that the checks refuse stays, so that they can name it.
        R = lax.stop_gradient(self.model.rewards)
        model = self.model.replace(rewards=jnp.where(jnp.isfinite(R), 0, R), reward_error=None)
        return model.replace(dead_ends=False, timing=None).ending(
            ends, jnp.where(wins, prize, 0).astype(R.dtype)
        )

    def maximised(self, ends: Array, wins: Array) -> Model:
        """That model, with the sign for a solver. It lacks P, which `jit` would copy."""
        model = self.paying(ends, wins, -1.0 if self.minimize else 1.0)
        return model.replace(stored=None, order=None)

    def graph(self) -> tuple[Graph, Array]:
        """The moves until the outcome is decided, and the allowed pairs."""
        model = lax.stop_gradient(self.paying(self.ends, self.goal, 0.0))
        return Graph(model.P, model.listing(), model.rewards.dtype), model.R != -jnp.inf

    def exact(self, v: Array, surely: Array) -> Array:
        """Chances from a solver's values. They are 1 only where that is sure."""
        v = -v if self.minimize else v
        exact = jnp.where(surely, 1 + 0 * v, abs(jnp.clip(v, 0, 1 - jnp.finfo(v.dtype).epsneg)))
        return with_derivative_of(exact, v)


@jax.jit
def _unsettled(question: Question) -> tuple[Model, Certain]:
    """The model that also ends where the chance is 0 or 1."""
    known = certain(*question.graph(), question.goal, question.minimize)
    return lax.stop_gradient(question).maximised(known.never | known.surely, known.surely), known


@jax.jit
def _chances(question: Question, known: Certain, found: Solution) -> Solution:
    model, ok = question.paying(question.ends, question.goal, 1.0), found.converged
    policy = jnp.where((known.never | known.surely) & ok, known.actions, found.policy)
    v = question.exact(found.v, known.surely)

    # The derivatives are the policy's own, since a chance of 0 or 1 may have a slope too.
    operator = Parameters.of(1.0, None).with_horizon(model).operator(model)
    fixed, w = lax.stop_gradient(operator), model.ended(jnp.where(ok, v, 0))
    may_end = question.graph()[0].entering(as_probs(policy, fixed.R) > 0, question.ends)
    rule, zero = (
        DecisionRule(jnp.maximum(policy, 0), question.ends | ~may_end),
        jnp.zeros_like(w[0]),
    )
    root = differentiable(operator, Root(w, zero, zero, fixed.q(fixed.expect(w))), rule, ok)
    v = with_derivative_of(v, root.w)

    worst = jnp.inf if question.minimize else -jnp.inf
    q = jnp.where((model.rewards == -jnp.inf) & (model.R != 0), worst, model.P.expect(v))
    return found.replace(v=v, q=q, policy=policy, minimizes=question.minimize)


@jax.jit
def _timed(question: Question) -> Model:
    return question.maximised(question.ends, question.goal)


@functools.partial(jax.jit, static_argnums=1)
def _timed_chances(question: Question, steps: int, found: Solution) -> Solution:
    needed, actions = certain_within(*question.graph(), question.goal, question.minimize, steps)
    if found.v.ndim == 1:
        surely = acts_surely = needed <= steps
    else:
        surely = needed[None] <= jnp.arange(steps, -1, -1, dtype=jnp.int32)[:, None]
        acts_surely, actions = surely[:-1], actions[None]
    policy = jnp.where(acts_surely & found.converged, actions, found.policy)
    q = -found.q if question.minimize and found.q is not None else found.q
    v = question.exact(found.v, surely)
    return found.replace(v=v, q=q, policy=policy, minimizes=question.minimize)
