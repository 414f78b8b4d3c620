"""Evaluation results as JSON and HTML."""
