"""TFRecord framing, and tf.Example to and from Arrow, in compiled kernels."""
