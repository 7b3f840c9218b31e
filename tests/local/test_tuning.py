import numpy as np
import pytest
import tensorflow as tf

from tff_lite.local.runners import SessionRunner


def run_tuned(fn, *arrays):
    """Returns the results, and the nodes of the tuned function by name."""
    inner = tf.function(fn)
    runner = SessionRunner(tf.function(lambda *tensors: inner(*tensors)).get_concrete_function(*arrays), 1)
    [function] = runner._session.graph.as_graph_def().library.function
    return runner(arrays), {node.name: node for node in function.node_def}


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.normal(size=shape), np.float32) for shape in shapes]


def test_chained_products_with_a_large_transposed_matrix_keep_their_values():
    def twice(a, b):
        once = tf.matmul(a, b, transpose_b=True)
        return once, tf.matmul(once, b, transpose_b=True)

    a, b = normal((3, 512), (512, 512))
    (once, again), nodes = run_tuned(twice, a, b)

    assert sum(node.op == "Transpose" for node in nodes.values()) == 4
    np.testing.assert_allclose(once, a @ b.T, atol=1e-3)
    np.testing.assert_allclose(again, a @ b.T @ b.T, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(
    ("rate_shape", "is_read_again", "is_moved"),
    [((), False, True), ((), True, False), ((1, 1, 1), False, False), ((100, 1), False, False)],
)
def test_a_rate_moves_into_a_product_only_where_the_values_stay(rate_shape, is_read_again, is_moved):
    def step(a, b, rate):
        product = tf.matmul(a, b, transpose_a=True, name="product")
        return tf.multiply(product, rate, name="scaled"), product if is_read_again else b

    a, b, rate = normal((5, 100), (5, 80), rate_shape)
    (scaled, other), nodes = run_tuned(step, a, b, rate)

    assert (nodes["product"].input[1] == "scaled:z:0") == is_moved
    np.testing.assert_allclose(scaled, a.T @ b * rate, atol=1e-5, strict=True)
    np.testing.assert_allclose(other, a.T @ b if is_read_again else b, atol=1e-5)


@pytest.mark.parametrize("shapes", [((0, 3), (3, 2)), ((2, 0), (0, 3)), ((1, 1), (1, 1)), ((7, 5), (5, 1))])
def test_products_of_empty_and_thin_matrices_and_of_nan_equal_numpys(shapes):
    a, b = normal(*shapes)
    a[:1, :1], b[:1] = np.nan, 0
    [product], _ = run_tuned(lambda a, b: [a @ b], a, b)
    np.testing.assert_allclose(product, a @ b, atol=1e-5, strict=True)
