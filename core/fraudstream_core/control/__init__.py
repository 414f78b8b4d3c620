"""Reading and writing the control topic."""
