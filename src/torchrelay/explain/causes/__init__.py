"""A file for each family of causes. A rule takes the facts, and gives a finding or None."""
