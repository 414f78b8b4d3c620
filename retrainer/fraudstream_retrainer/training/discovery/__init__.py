"""Finds the entities in a training set, and chooses which of their features a model takes."""
