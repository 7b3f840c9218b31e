"""TensorFlow computations, under TensorFlow Federated's name for them."""

from tff_lite.frontend.decorators import tf_computation as computation

__all__ = ["computation"]
