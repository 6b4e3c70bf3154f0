"""The process that trains: its peers, its signals, its random state and what it reports."""
