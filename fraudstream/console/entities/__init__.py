"""Cards, merchants, devices and other entities, and their payments."""
