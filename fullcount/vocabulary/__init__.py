"""Exact vocabularies in bounded memory, as tf.Transform orders and writes them."""
