"""Format results for people and for programs: tables, JSON, YAML and the history's timeline."""
