"""Scoring rows and files with a trained model."""
