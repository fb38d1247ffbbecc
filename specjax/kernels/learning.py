"""The native matmul for plain float32 weights, with native gradients: training on a CPU."""

import jax
import jax.numpy as jnp


def learning_matmul(x: jax.Array, weight: jax.Array, outputs: int) -> jax.Array:
    """As `matmul` with the weight in bfloat16. Padding, which is zero, costs nothing."""
    flat = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    if weight.shape != (outputs, flat.shape[1]):  # The kernel trusts these with raw pointers.
        raise ValueError(f"a weight of {weight.shape} cannot take {x.shape} to {outputs} outputs")
    return _product(flat, weight).reshape(*x.shape[:-1], outputs)


def _call(kernel: str, shape: tuple[int, ...], *matrices: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(kernel, result, vmap_method="sequential")(*matrices)


@jax.custom_vjp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return _call("SpecjaxForward", (len(x), len(weight)), x, weight)


def _gradients(inputs: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple:
    x, weight = inputs
    return (
        _call("SpecjaxInputGradient", x.shape, gradient, weight),
        _call("SpecjaxWeightGradient", weight.shape, gradient, x),
    )


_product.defvjp(lambda x, weight: (_product(x, weight), (x, weight)), _gradients)
