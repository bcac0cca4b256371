"""tf.Transform's analysis and apply steps, evaluated over work units.

Every use of tf.Transform's internals is in this package, pinned by the parity tests. Nothing is
imported here, so that workers which only count tokens do not load TensorFlow.
"""
