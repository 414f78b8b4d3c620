"""The retrainer service: it archives transactions and labels, detects drift, and trains and promotes models."""
