"""The order of the data, each rank's share of it, and the position that a resume returns to."""
