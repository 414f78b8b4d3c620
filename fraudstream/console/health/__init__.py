"""What the health page shows: the state of each server and role, and the figures of the last days."""
