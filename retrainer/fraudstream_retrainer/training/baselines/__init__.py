"""Baseline models from the literature, listed in `catalogue.py`. Each is converted to arrays for the scorer."""
