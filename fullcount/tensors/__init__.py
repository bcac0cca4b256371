"""TensorFlow's edge: Arrow columns as tensors and back, for tf.Transform and tf.data."""
