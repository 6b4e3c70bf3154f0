"""The dashboard's views. Each module's `view` turns a request's parameters into a template and its values."""
