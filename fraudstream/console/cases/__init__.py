"""Cases: the alerts of one card, and what analysts do with them."""
