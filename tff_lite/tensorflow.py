"""TensorFlow computations, under TensorFlow Federated's name for them."""

from tff_lite.frontend.decorators import tf_computation as computation
from tff_lite.missing_names import advise_in_module

__all__ = ["computation"]

advise_in_module(__name__)
