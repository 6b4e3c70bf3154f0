"""A module for each command: `SUMMARY`, `EXAMPLE`, `add_flags(parser)` and `execute(arguments)`."""
