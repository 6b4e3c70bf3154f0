"""Store local jobs and their logs on disk. docs/reference/local.md gives the layout."""
