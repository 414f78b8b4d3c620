"""Model bundles, their inputs, and which one is live."""
