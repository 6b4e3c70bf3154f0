"""A job's history as people see it: in a terminal, or as a page. Both show what `figures` works out."""
