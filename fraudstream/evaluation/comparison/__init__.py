"""The models side by side on one file."""
