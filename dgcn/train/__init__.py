"""The training command: `python -m dgcn.train`."""
