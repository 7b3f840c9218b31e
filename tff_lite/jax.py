"""JAX computations, which mix freely with TensorFlow ones."""

from tff_lite.frontend.decorators import jax_computation as computation

__all__ = ["computation"]
