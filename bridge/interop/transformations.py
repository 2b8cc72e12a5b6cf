"""Optax transformations for the torch optimizers that stock Optax does not compute exactly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree import map as each
from optax import GradientTransformation as Transformation


class StepsState(NamedTuple):
    """Not called `count`, since in a checkpoint a count on its own is the sign of a schedule."""

    steps: jax.Array


class AMSGradState(NamedTuple):
    count: jax.Array
    mu: Any
    nu: Any
    nu_max: Any


class NAdamState(NamedTuple):
    count: jax.Array
    mu: Any
    nu: Any
    mu_product: jax.Array


class AdagradState(NamedTuple):
    count: jax.Array
    sum_of_squares: Any


class RpropState(NamedTuple):
    count: jax.Array
    prev: Any
    step_size: Any


def _start() -> jax.Array:
    return jnp.zeros([], jnp.int32)


def _filled(params: Any, value: float = 0) -> Any:
    return each(lambda parameter: jnp.full_like(parameter, value), params)


def _next(state: Any) -> tuple[jax.Array, jax.Array]:
    """The new count, and the same as the widest float that JAX has."""
    count = optax.safe_increment(state.count)
    return count, count.astype(float)


def _moments(updates: Any, state: Any, b1: float, b2: float) -> tuple[Any, Any]:
    mu = each(lambda m, g: b1 * m + (1 - b1) * g, state.mu, updates)
    return mu, each(lambda v, g: b2 * v + (1 - b2) * g * g, state.nu, updates)


def _like(updates: Any, direction: Callable[..., jax.Array], *trees: Any) -> Any:
    return each(lambda update, *leaves: direction(*leaves).astype(update.dtype), updates, *trees)


def _adam_like(
    b1: float, b2: float, direction: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
) -> Transformation:
    def update(updates: Any, state: Any, params: Any = None) -> Any:
        (count, t), (mu, nu) = _next(state), _moments(updates, state, b1, b2)
        return _like(updates, lambda m, v: direction(m, v, t), mu, nu), optax.ScaleByAdamState(count, mu, nu)

    return Transformation(lambda params: optax.ScaleByAdamState(_start(), _filled(params), _filled(params)), update)


def scale_by_uncorrected_adam(b1: float, b2: float, eps: float) -> Transformation:
    return _adam_like(b1, b2, lambda m, v, t: m / (jnp.sqrt(v) + eps))


def scale_by_radam(b1: float, b2: float, eps: float) -> Transformation:
    """Torch adds eps before the bias correction, and Optax after it."""
    limit = 2 / (1 - b2) - 1

    def direction(m: jax.Array, v: jax.Array, t: jax.Array) -> jax.Array:
        correction = -jnp.expm1(t * jnp.log(b2))  # 1 - b2**t, which float32 would lose to cancellation
        rho = limit - 2 * t * b2**t / correction
        rectifier = jnp.sqrt(jnp.abs((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)))
        return m / (1 - b1**t) * jnp.where(rho > 5, rectifier * jnp.sqrt(correction) / (jnp.sqrt(v) + eps), 1)

    return _adam_like(b1, b2, direction)


def scale_by_amsgrad(b1: float, b2: float, eps: float) -> Transformation:
    """Torch takes the maximum before the bias correction, and Optax after it."""

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        (count, t), (mu, nu) = _next(state), _moments(updates, state, b1, b2)
        nu_max = each(jnp.maximum, state.nu_max, nu)
        steps = _like(updates, lambda m, v: m / (1 - b1**t) / (jnp.sqrt(v / (1 - b2**t)) + eps), mu, nu_max)
        return steps, AMSGradState(count, mu, nu, nu_max)

    return Transformation(lambda params: AMSGradState(_start(), *(_filled(params) for _ in range(3))), update)


def scale_by_nadam(b1: float, b2: float, eps: float, momentum_decay: float, scalars: Any) -> Transformation:
    """Torch's momentum rises on a schedule, and it keeps the running product in the dtype `scalars`."""

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        (count, t), (mu, nu) = _next(state), _moments(updates, state, b1, b2)
        now, then = (b1 * (1 - 0.5 * 0.96 ** (step * momentum_decay)) for step in (t, t + 1))
        product = state.mu_product * now.astype(state.mu_product.dtype)
        wide = product.astype(t.dtype)

        def direction(g: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            return (g * (1 - now) / (1 - wide) + m * then / (1 - wide * then)) / (jnp.sqrt(v / (1 - b2**t)) + eps)

        return _like(updates, direction, updates, mu, nu), NAdamState(count, mu, nu, product)

    def init(params: Any) -> Any:
        return NAdamState(
            _start(), _filled(params), _filled(params), jnp.ones([], jax.dtypes.canonicalize_dtype(scalars))
        )

    return Transformation(init, update)


def scale_by_adagrad(initial: float, eps: float, lr_decay: float) -> Transformation:
    """Torch adds eps outside the root, and Optax inside it."""

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        count, t = _next(state)
        sums = each(lambda total, g: total + g * g, state.sum_of_squares, updates)
        steps = _like(updates, lambda g, total: g / (jnp.sqrt(total) + eps) / (1 + (t - 1) * lr_decay), updates, sums)
        return steps, AdagradState(count, sums)

    return Transformation(lambda params: AdagradState(_start(), _filled(params, initial)), update)


def _by_step(change: Callable[[Any, Any, jax.Array], Any]) -> Transformation:
    def update(updates: Any, state: Any, params: Any = None) -> Any:
        return change(updates, params, state.steps), StepsState(optax.safe_increment(state.steps))

    return Transformation(lambda params: StepsState(_start()), update)


def counted(transformation: Transformation) -> Transformation:
    """For an optimizer whose steps torch counts, and Optax does not."""
    return optax.chain(transformation, _by_step(lambda updates, params, step: updates))


def dampen_after_first_step(dampening: float) -> Transformation:
    """Torch's SGD starts its momentum from the first gradient, undamped."""
    return _by_step(lambda updates, _, step: each(lambda g: jnp.where(step == 0, g, g * (1 - dampening)), updates))


def rprop(lr: float, shrink: float, grow: float, smallest: float, largest: float) -> Transformation:
    """Stock Optax applies the update of the step before."""

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        signs = each(lambda g, before: jnp.sign(g * before), updates, state.prev)
        sizes = each(
            lambda size, sign: jnp.clip(
                jnp.where(sign > 0, size * grow, jnp.where(sign < 0, size * shrink, size)), smallest, largest
            ),
            state.step_size,
            signs,
        )
        kept = each(lambda g, sign: jnp.where(sign < 0, 0, g), updates, signs)
        return each(lambda g, size: -jnp.sign(g) * size, kept, sizes), RpropState(_next(state)[0], kept, sizes)

    return Transformation(lambda params: RpropState(_start(), _filled(params), _filled(params, lr)), update)


def adafactor(lr: Any, beta2_decay: float, smallest_scale: float, clip: float, weight_decay: float) -> Transformation:
    """Stock Optax's parts, with torch's cap on the step and its decay by the learning rate."""
    rate = lr if callable(lr) else lambda count: lr

    def decay_rate(count: jax.Array, _: float) -> jax.Array:
        return 1 - (count + 1).astype(float) ** beta2_decay

    def capped(updates: Any, params: Any, step: jax.Array) -> Any:
        size = jnp.minimum(rate(step), (step + 1).astype(float) ** -0.5)
        return _like(updates, lambda u, p: -size * u - rate(step) * weight_decay * p, updates, params)

    return optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=0, decay_rate_fn=decay_rate),
        optax.clip_by_block_rms(clip),
        optax.scale_by_param_block_rms(smallest_scale),
        _by_step(capped),
    )
