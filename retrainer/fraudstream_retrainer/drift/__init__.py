"""Drift detection. `monitor.CHECKS` lists the checks; the other modules hold their statistics."""
