import numpy as np
import tensorflow as tf

from tff_lite.local.runners import SessionRunner


def test_chained_products_with_a_large_transposed_matrix_keep_their_values():
    @tf.function
    def twice(a, b):
        once = tf.matmul(a, b, transpose_b=True)
        return once, tf.matmul(once, b, transpose_b=True)

    a, b = (np.random.default_rng(0).normal(size=(rows, 512)).astype(np.float32) for rows in (3, 512))
    runner = SessionRunner(tf.function(lambda a, b: twice(a, b)).get_concrete_function(a, b), 1)

    once, again = runner([a, b])

    functions = runner._session.graph.as_graph_def().library.function
    assert sum(node.op == "Transpose" for function in functions for node in function.node_def) == 4
    np.testing.assert_allclose(once, a @ b.T, atol=1e-3)
    np.testing.assert_allclose(again, a @ b.T @ b.T, rtol=1e-4, atol=1e-2)
