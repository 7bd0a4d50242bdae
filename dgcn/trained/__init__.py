"""A trained run, opened for use on a graph: what `predict`, `evaluate` and `export` share."""
