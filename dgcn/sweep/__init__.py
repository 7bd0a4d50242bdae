"""`python -m dgcn.sweep`: a run for each combination of some settings, and the best by validation."""
