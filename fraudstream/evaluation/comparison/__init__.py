"""Trains several kinds of model on one file, and ranks them."""
