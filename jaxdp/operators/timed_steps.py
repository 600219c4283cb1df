"""What a step of a timed model discounts by, takes and pays, given gamma for a unit of time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import faint, roundoff
from jaxdp.core.status import Check, Status
from jaxdp.model.checked import Model
from jaxdp.model.checks import used_pairs
from jaxdp.model.timing import Timing
from jaxdp.model.transitions import Transitions
from jaxdp.operators.discount import Discount
from jaxdp.operators.varying import COMPUTED, Durations, VaryingDiscount
from jaxdp.xla.calculus import with_derivative_of


def step_discounts(
    model: Model, timing: Timing, base: Discount, is_rough: bool = False
) -> VaryingDiscount:
    """gamma ** time, times the model's own discount. For an exponential time, its mean."""
    one, u = jnp.ones((len(model.rewards), 1), base.gamma.dtype), roundoff(base.gamma.dtype)
    gamma, leak, errors = base.gamma * one, base.delta * one, base.error * one
    force, is_myopic = interest(base), base.gamma == 0
    if (time := timing.column("duration")) is not None:
        whole = jnp.where(time == 1, base.gamma, (time == 0).astype(one.dtype))  # at gamma 0
        gamma = jnp.where(is_myopic, whole, jnp.exp(-force * time))
        leak = jnp.where(is_myopic, 1 - whole, -jnp.expm1(-force * time))
        errors = base.error * time * gamma
    elif (rate := _rates(timing, force)) is not None:
        time = 1 / (force + rate)
        is_last = is_myopic | _is_paid_once(model, timing, force)
        gamma, leak = jnp.where(is_last, 0, rate * time), jnp.where(is_last, 1, force * time)
        errors = base.error * time * gamma

    if (discount := timing.column("discount")) is not None:
        shortfall, unknown = 1 - discount, jnp.zeros_like(discount)
        if timing.rounding is not None:
            lost, is_known = timing.rounding
            shortfall -= lax.stop_gradient(lost).reshape(discount.shape)
            is_exact = (is_known > 0) | (discount == 1)
            unknown = jnp.where(is_exact, 0, u * jnp.where(discount < 1, 0.5, discount))
        cancelled = jnp.where(discount > 1, COMPUTED * u * leak, 0)
        errors = errors * discount + gamma * unknown + cancelled
        gamma, leak = gamma * discount, leak + gamma * shortfall
    if timing.duration is not None:  # however long a step takes, it doesn't hide a dead end
        is_seen = ~is_myopic & (discount is None or discount > 0)
        gamma += jnp.where(is_seen & (gamma == 0), jnp.finfo(one.dtype).tiny, 0).astype(one.dtype)
    used = _used(model, gamma)
    if is_rough and gamma.shape[1] > 1:
        return VaryingDiscount.of(gamma, 1 - gamma, errors, used, model.terminal).rough()
    return VaryingDiscount.of(gamma, leak, errors, used, model.terminal)


def step_durations(model: Model, timing: Timing) -> Durations | None:
    """The mean time that each step takes, unless all take the same."""
    rates = _rates(timing, jnp.zeros((), model.rewards.dtype))
    time = timing.column("duration") if rates is None else 1 / rates
    return None if time is None else Durations.of(time, _used(model, time))


def step_times(timing: Timing, base: Discount) -> Array | None:
    """In continuous time, the mean discounted time of each step."""
    force = interest(base)
    if (rates := _rates(timing, force)) is None:
        return None
    return jnp.where(base.gamma == 0, 0, 1 / (force + rates))


def with_step_rewards(model: Model, base: Discount, is_average: bool) -> Model:
    """The model whose R is what a whole step pays, where that isn't so already."""
    timing, R = model.timing, model.rewards
    if timing is None or (times := step_times(timing, base)) is None:
        return model
    is_finite = jnp.isfinite(R)
    paid = jnp.where(is_finite, R, 0) * times
    size = abs(paid)
    if (lump := timing.column("lump")) is not None:
        # Undiscounted, a state that is never left counts as a loop, which mustn't pay it again.
        loops = is_never_left(timing) & (base.delta == 0)
        loops &= is_average or ~_is_paid_once(model, timing, interest(base))
        paid, size = paid + jnp.where(loops, 0, lump), size + abs(lump)
    error = jnp.where(_used(model, R), COMPUTED * lax.stop_gradient(size), 0)
    stored = _at_unit_rate(model.stored, is_never_left(timing)) if is_average else model.stored
    return model.replace(stored=stored, rewards=jnp.where(is_finite, paid, R), reward_error=error)


def _at_unit_rate(P: Transitions, pairs: Array) -> Transitions:
    """P, with the derivatives that these pairs have if they stay at rate 1, not at a faint one."""

    def rescaled(p: Array) -> Array:
        if p.dtype.kind != "f" or p.shape[:-1] != pairs.shape:
            return p
        return with_derivative_of(p, jnp.where(pairs[..., None], faint(p.dtype) * p, p))

    return jax.tree.map(rescaled, P)


def endless_checks(
    model: Model, base: Discount, mixes: bool, is_finite: bool, is_average: bool
) -> list[Check]:
    """The rules for steps whose discounted time is infinite.

    The solvers take such a step as a loop, in which one decides again. That is the same, unless the
    choice `mixes` it with others, or the horizon `is_finite`.
    """
    timing, R, force = model.timing, model.rewards, interest(base, at_zero=jnp.inf).min()
    assert timing is not None
    rate = timing.column("rate")
    assert rate is not None
    used, never = used_pairs(R, model.terminal), is_never_left(timing)
    is_endless = used & (force + jnp.where(never, 0, rate) <= 0)
    is_mixed = is_endless & mixes & (used.sum(1, keepdims=True) > 1)
    is_mixed &= is_average or ~_is_paid_once(model, timing, force)

    def mixed(s: int, a: int) -> str:
        return (
            f"state {s}, action {a} has no rate, so once drawn it is kept for ever, but the policy "
            "mixes it with others; give it a rate, forbid it, or discount"
        )

    def infinite(s: int, a: int) -> str:
        return (
            f"state {s}, action {a} is left too slowly for this gamma, so one step is worth an "
            "infinite amount; give it a rate, make the state terminal, or lower gamma"
        )

    is_infinite = is_endless & is_finite & ((R != 0) | (force < 0))
    return [
        Check(Status.BAD_TIMING, is_mixed, mixed),
        Check(Status.BAD_TIMING, is_infinite, infinite),
    ]


def without_last_lumps(model: Model) -> tuple[Model, Array | bool]:
    """The model in which staying for ever pays no lump, and the states where it did."""
    if (timing := model.timing) is None or (lump := timing.column("lump")) is None:
        return model, False
    is_last = is_never_left(timing) & (lump != 0) & used_pairs(model.rewards, model.terminal)
    return model.replace(timing=timing.replace(lump=jnp.where(is_last, 0, lump))), is_last.any(1)


def is_never_left(timing: Timing) -> Array:
    """The pairs with no rate. `from_rates` has given them a faint one of staying."""
    rate = timing.column("rate")
    assert rate is not None
    return rate == faint(rate.dtype)


def interest(base: Discount, at_zero: float = 0.0) -> Array:
    """-log gamma, the force of interest."""
    is_near_one = base.delta < 0.5
    near = jnp.log1p(-jnp.where(is_near_one, base.delta, 0))
    far = jnp.log(jnp.where(is_near_one | (base.gamma == 0), 1, base.gamma))
    return jnp.where(base.gamma == 0, at_zero, 0 - near - far)


def _rates(timing: Timing, force: Array) -> Array | None:
    """Undiscounted, a state that is never left is entered anew in each unit of time."""
    if (rate := timing.column("rate")) is None:
        return None
    return jnp.where(is_never_left(timing) & (force == 0), 1, rate)


def _is_paid_once(model: Model, timing: Timing, force: Array) -> Array:
    """The pairs that are never left, and pay nothing but a lump, which no discount makes last."""
    if (lump := timing.column("lump")) is None:
        return jnp.bool_(False)
    return is_never_left(timing) & (force == 0) & (model.rewards == 0) & (lump != 0)


def _used(model: Model, table: Array) -> Array:
    """Which of a table's entries count."""
    return used_pairs(
        model.rewards if table.shape[1] > 1 else jnp.zeros_like(table), model.terminal
    )
