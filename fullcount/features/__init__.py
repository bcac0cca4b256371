"""Features without TensorFlow: what `features` asks for, and the fitted plan that does it."""
