"""What needs the `tfx` extra: a preprocessing_fn, a run_fn, tensors and tf.data."""
