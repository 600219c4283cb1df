"""Measures of risk and their values, in extended precision, for rows along the last axis."""

import numpy as np

from jaxdp import risk

LONG = np.longdouble


def _filled(z, room, mass):
    order = np.argsort(z, -1)
    room = np.take_along_axis(room, order, -1)
    taken = np.clip(mass - (room.cumsum(-1) - room), 0, room)
    return np.take_along_axis(taken, np.argsort(order, -1), -1)


def _tilted(z, p, aversion):
    """The entropic measure, for an aversion above 0, and its row."""
    least = np.where(p > 0, z, np.inf).min(-1, keepdims=True)
    x = np.where(p > 0, aversion * (least - z), 0)
    terms, excess = p * np.exp(x), (p * np.expm1(x)).sum(-1, keepdims=True)
    total = terms.sum(-1, keepdims=True)
    logarithm = np.where(excess > -0.5, np.log1p(np.maximum(excess, -0.5)), np.log(total))
    return least - logarithm / aversion, terms / total


def worst(measure, z, p):
    """The measure of each row, and its worst case."""
    z, p = np.broadcast_arrays(np.asarray(z, LONG), np.asarray(p, LONG))
    if measure.optimistic:
        value, q = worst(measure.replace(optimistic=False), -z, p)
        return -value, q
    p = p / p.sum(-1, keepdims=True)
    own = {name: np.asarray(x, LONG) for name, x in measure.parameters().items()}
    x = next(iter(own.values()))[..., None]
    match measure:
        case risk.L1():
            taken = _filled(-z, p, x / 2)
            lowest = np.where((p > 0) | measure.anywhere, z, np.inf).argmin(-1)
            q = p - taken + np.eye(z.shape[-1])[lowest] * taken.sum(-1, keepdims=True)
        case risk.CVaR():
            q = _filled(z, p, x) / x
        case risk.Interval() | risk.Linf():
            is_box = isinstance(measure, risk.Linf)
            low, high = np.clip((p - x, (p + x) * (p > 0)) if is_box else [*own.values()], 0, 1)
            q = low + _filled(z, high - low + 0 * p, 1 - low.sum(-1, keepdims=True))
        case risk.Entropic():
            value, q = _tilted(np.sign(x) * z, p, abs(x))
            return (np.sign(x) * value)[..., 0], q
        case risk.KL():
            spread = np.ptp(
                np.where(p > 0, z, np.take_along_axis(z, p.argmax(-1)[..., None], -1)),
                -1,
                keepdims=True,
            )
            low, high, least = (
                LONG(-30),
                LONG(60),
                np.where(p > 0, z, np.inf).min(-1, keepdims=True),
            )
            for _ in range(48):
                aversion = np.exp(middle := (low + high) / 2)
                y = (z - least) / np.where(spread > 0, spread, 1)
                value, q = _tilted(y, p, aversion)
                is_inside = aversion * (value - (q * y).sum(-1, keepdims=True)) < x
                low, high = np.where(is_inside, middle, low), np.where(is_inside, high, middle)
            return (least + spread * (value - x / aversion))[..., 0], q
    return (q * z).sum(-1), q


def action_values(measure, P, R, gamma, v):
    """q, and the worst case. R is by pair or by outcome, and leading axes are a batch."""
    gamma, R = np.asarray(gamma, LONG)[..., None], np.asarray(R, LONG)
    ahead = gamma * np.asarray(v, LONG)[..., None, None, :]
    if R.ndim == P.ndim:
        return worst(measure, R + ahead, P)
    future, rows = worst(measure, ahead, P)
    return R + future, rows


def values(measure, P, R, gamma, guess, policy=None, temperature=None, terminal=None):
    """The fixed point, by Newton's method from a guess, with a check that it has been reached."""
    v, S = np.asarray(guess, LONG), P.shape[-1]
    live = np.ones(S) if terminal is None else ~np.asarray(terminal)
    for _ in range(30):
        q, rows = action_values(measure, P, R, gamma, v)
        probs = np.eye(q.shape[-1])[q.argmax(-1)] if policy is None else policy
        if temperature is not None and policy is None:
            probs = np.exp((q - q.max(-1, keepdims=True)) / temperature)
            probs /= probs.sum(-1, keepdims=True)
        q = np.where(probs > 0, q - (temperature or 0) * np.log(np.where(probs > 0, probs, 1)), 0)
        residual = ((probs * q).sum(-1) - v) * live
        chain = ((probs * gamma)[..., None] * rows).sum(-2) * live[..., None]
        step = np.linalg.solve(np.eye(S) - chain.astype(float), residual.astype(float)[..., None])
        v = v + step[..., 0]
        if (abs(step[..., 0]).max(-1) <= 1e-15 * abs(v).max(-1)).all():
            break
    assert (abs(step[..., 0]).max(-1) <= 1e-13 * abs(v).max(-1)).all()
    return v
