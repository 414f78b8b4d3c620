"""Turns the labels into the control records from which workers compute each entity's fraud history."""
