"""A module for each command, with `add_flags(parser)` and `execute(arguments)`. `cli.parser` lists them."""
