"""tf.Transform's analysis and apply steps, evaluated over work units."""
