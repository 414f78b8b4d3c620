"""What helps an analyst with an alert: similar past cases, and linked cards."""
