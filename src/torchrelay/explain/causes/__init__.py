"""The rules of `why`, in one module for each family of causes. Each maps `Facts` to a `Finding` or None."""
