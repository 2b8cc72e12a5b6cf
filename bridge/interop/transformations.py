"""Optax transformations for the torch optimizers that stock Optax does not compute exactly.

As in the papers, `g` is a gradient, `m` and `v` are its first and second moments, and `t` is the number of the step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from optax import GradientTransformation, Params, ScaleByAdamState, Updates


class StepsState(NamedTuple):
    """The number of steps taken. It is not called `count`: in a checkpoint, a count on its own shows a schedule."""

    steps: jax.Array


class AMSGradState(NamedTuple):
    """Adam's state, and the largest second moment so far."""

    count: jax.Array
    mu: Updates
    nu: Updates
    nu_max: Updates


class NAdamState(NamedTuple):
    """Adam's state, and the product of the momentum's decay rates so far."""

    count: jax.Array
    mu: Updates
    nu: Updates
    mu_product: jax.Array


class AdagradState(NamedTuple):
    """The sum of the squared gradients."""

    count: jax.Array
    sum_of_squares: Updates


class RpropState(NamedTuple):
    """The last gradient, and the size of each element's step."""

    count: jax.Array
    prev: Updates
    step_size: Updates


def _zero_count() -> jax.Array:
    return jnp.zeros([], jnp.int32)


def _next_count(count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new count, and the same as the widest float that JAX has."""
    count = optax.safe_increment(count)
    return count, count.astype(float)


def _filled(params: Params, value: float = 0) -> Updates:
    return jax.tree.map(lambda parameter: jnp.full_like(parameter, value), params)


def _next_moments(
    updates: Updates, state: ScaleByAdamState | AMSGradState | NAdamState, b1: float, b2: float
) -> tuple[Updates, Updates]:
    mu = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.mu, updates)
    nu = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, state.nu, updates)
    return mu, nu


def _new_updates(updates: Updates, direction: Callable[..., jax.Array], *trees: Updates) -> Updates:
    """`direction` of the leaves of `trees`, in the dtypes that `updates` has."""

    def one(update: jax.Array, *leaves: jax.Array) -> jax.Array:
        return direction(*leaves).astype(update.dtype)

    return jax.tree.map(one, updates, *trees)


def _with_adams_state(
    b1: float, b2: float, direction: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
) -> GradientTransformation:
    """A transformation that keeps Adam's moments, and whose update is `direction(m, v, t)`."""

    def init(params: Params) -> ScaleByAdamState:
        return ScaleByAdamState(_zero_count(), _filled(params), _filled(params))

    def update(
        updates: Updates, state: ScaleByAdamState, params: Params | None = None
    ) -> tuple[Updates, ScaleByAdamState]:
        count, t = _next_count(state.count)
        mu, nu = _next_moments(updates, state, b1, b2)
        updates = _new_updates(updates, lambda m, v: direction(m, v, t), mu, nu)
        return updates, ScaleByAdamState(count, mu, nu)

    return GradientTransformation(init, update)


def scale_by_uncorrected_adam(b1: float, b2: float, eps: float) -> GradientTransformation:
    """Adam with no bias correction, as FusedAdam has with `bias_correction=False`."""
    return _with_adams_state(b1, b2, lambda m, v, t: m / (jnp.sqrt(v) + eps))


def scale_by_radam(b1: float, b2: float, eps: float) -> GradientTransformation:
    """Torch's RAdam, which adds eps before the bias correction. Optax's adds it after."""
    rho_limit = 2 / (1 - b2) - 1

    def direction(m: jax.Array, v: jax.Array, t: jax.Array) -> jax.Array:
        correction = -jnp.expm1(t * jnp.log(b2))  # 1 - b2**t, which float32 would lose to cancellation
        rho = rho_limit - 2 * t * b2**t / correction
        numerator = (rho - 4) * (rho - 2) * rho_limit
        denominator = (rho_limit - 4) * (rho_limit - 2) * rho
        rectifier = jnp.sqrt(jnp.abs(numerator / denominator))
        adaptive = rectifier * jnp.sqrt(correction) / (jnp.sqrt(v) + eps)
        m_hat = m / (1 - b1**t)
        return m_hat * jnp.where(rho > 5, adaptive, 1)

    return _with_adams_state(b1, b2, direction)


def scale_by_amsgrad(b1: float, b2: float, eps: float) -> GradientTransformation:
    """Torch's AMSGrad, which takes the maximum before the bias correction. Optax's takes it after."""

    def init(params: Params) -> AMSGradState:
        return AMSGradState(_zero_count(), _filled(params), _filled(params), _filled(params))

    def update(updates: Updates, state: AMSGradState, params: Params | None = None) -> tuple[Updates, AMSGradState]:
        count, t = _next_count(state.count)
        mu, nu = _next_moments(updates, state, b1, b2)
        nu_max = jax.tree.map(jnp.maximum, state.nu_max, nu)

        def direction(m: jax.Array, v: jax.Array) -> jax.Array:
            m_hat = m / (1 - b1**t)
            v_hat = v / (1 - b2**t)
            return m_hat / (jnp.sqrt(v_hat) + eps)

        updates = _new_updates(updates, direction, mu, nu_max)
        return updates, AMSGradState(count, mu, nu, nu_max)

    return GradientTransformation(init, update)


def scale_by_nadam(
    b1: float, b2: float, eps: float, momentum_decay: float, product_dtype: DTypeLike
) -> GradientTransformation:
    """Torch's NAdam, whose momentum rises on a schedule. It keeps the running product in `product_dtype`."""

    def momentum_at(t: jax.Array) -> jax.Array:
        return b1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))

    def init(params: Params) -> NAdamState:
        product = jnp.ones([], jax.dtypes.canonicalize_dtype(product_dtype))
        return NAdamState(_zero_count(), _filled(params), _filled(params), product)

    def update(updates: Updates, state: NAdamState, params: Params | None = None) -> tuple[Updates, NAdamState]:
        count, t = _next_count(state.count)
        mu, nu = _next_moments(updates, state, b1, b2)
        momentum = momentum_at(t)
        next_momentum = momentum_at(t + 1)
        product = state.mu_product * momentum.astype(state.mu_product.dtype)
        wide_product = product.astype(t.dtype)

        def direction(g: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            from_gradient = g * (1 - momentum) / (1 - wide_product)
            from_moment = m * next_momentum / (1 - wide_product * next_momentum)
            v_hat = v / (1 - b2**t)
            return (from_gradient + from_moment) / (jnp.sqrt(v_hat) + eps)

        updates = _new_updates(updates, direction, updates, mu, nu)
        return updates, NAdamState(count, mu, nu, product)

    return GradientTransformation(init, update)


def scale_by_adagrad(initial: float, eps: float, lr_decay: float) -> GradientTransformation:
    """Torch's Adagrad, which adds eps outside the root. Optax's adds it inside."""

    def init(params: Params) -> AdagradState:
        return AdagradState(_zero_count(), _filled(params, initial))

    def update(updates: Updates, state: AdagradState, params: Params | None = None) -> tuple[Updates, AdagradState]:
        count, t = _next_count(state.count)
        sums = jax.tree.map(lambda total, g: total + g * g, state.sum_of_squares, updates)
        slowdown = 1 + (t - 1) * lr_decay

        def direction(g: jax.Array, total: jax.Array) -> jax.Array:
            return g / (jnp.sqrt(total) + eps) / slowdown

        updates = _new_updates(updates, direction, updates, sums)
        return updates, AdagradState(count, sums)

    return GradientTransformation(init, update)


def _with_steps(change: Callable[[Updates, Params, jax.Array], Updates]) -> GradientTransformation:
    """A transformation that counts its steps, and whose update is `change(updates, params, steps_so_far)`."""

    def init(params: Params) -> StepsState:
        return StepsState(_zero_count())

    def update(updates: Updates, state: StepsState, params: Params | None = None) -> tuple[Updates, StepsState]:
        updates = change(updates, params, state.steps)
        return updates, StepsState(optax.safe_increment(state.steps))

    return GradientTransformation(init, update)


def counted(transformation: GradientTransformation) -> GradientTransformation:
    """`transformation` with a count, for an optimizer whose steps torch counts and Optax does not."""
    counter = _with_steps(lambda updates, params, steps: updates)
    return optax.chain(transformation, counter)


def dampen_after_first_step(dampening: float) -> GradientTransformation:
    """The dampening of torch's SGD, which starts its momentum from the first gradient, undamped."""

    def dampen(updates: Updates, params: Params, steps: jax.Array) -> Updates:
        is_first = steps == 0
        return jax.tree.map(lambda g: jnp.where(is_first, g, g * (1 - dampening)), updates)

    return _with_steps(dampen)


def rprop(lr: float, shrink: float, grow: float, smallest: float, largest: float) -> GradientTransformation:
    """Torch's Rprop, which applies this step's update. Optax's applies that of the step before."""

    def next_size(size: jax.Array, agreement: jax.Array) -> jax.Array:
        unless_growing = jnp.where(agreement < 0, size * shrink, size)
        size = jnp.where(agreement > 0, size * grow, unless_growing)
        return jnp.clip(size, smallest, largest)

    def init(params: Params) -> RpropState:
        return RpropState(_zero_count(), _filled(params), _filled(params, lr))

    def update(updates: Updates, state: RpropState, params: Params | None = None) -> tuple[Updates, RpropState]:
        agreements = jax.tree.map(lambda g, before: jnp.sign(g * before), updates, state.prev)
        sizes = jax.tree.map(next_size, state.step_size, agreements)
        kept = jax.tree.map(lambda g, agreement: jnp.where(agreement < 0, 0, g), updates, agreements)
        updates = jax.tree.map(lambda g, size: -jnp.sign(g) * size, kept, sizes)
        return updates, RpropState(optax.safe_increment(state.count), kept, sizes)

    return GradientTransformation(init, update)


def adafactor(
    lr: optax.ScalarOrSchedule, beta2_decay: float, smallest_scale: float, clip: float, weight_decay: float
) -> GradientTransformation:
    """Torch's Adafactor: stock Optax's parts, with torch's cap on the step and its decay by the learning rate."""

    def decay_rate(count: jax.Array, _: float) -> jax.Array:
        t = (count + 1).astype(float)
        return 1 - t**beta2_decay

    def descend(updates: Updates, params: Params, steps: jax.Array) -> Updates:
        rate = lr(steps) if callable(lr) else lr
        t = (steps + 1).astype(float)
        capped_rate = jnp.minimum(rate, t**-0.5)

        def direction(update: jax.Array, parameter: jax.Array) -> jax.Array:
            return -capped_rate * update - rate * weight_decay * parameter

        return _new_updates(updates, direction, updates, params)

    return optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=0, decay_rate_fn=decay_rate),
        optax.clip_by_block_rms(clip),
        optax.scale_by_param_block_rms(smallest_scale),
        _with_steps(descend),
    )
