"""The settings of a run, each declared once. Free of torch, so that `--help` is quick."""
