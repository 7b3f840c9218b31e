"""`fit` and `evaluate`: federated training in Keras's manner."""
