"""Search distributions and their updates. They know nothing of parents or mates."""
