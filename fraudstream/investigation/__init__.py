"""Helps an analyst to investigate an alert, by finding similar past cases and linked cards."""
