"""`python -m dgcn.plan`: the ranks, grid, memory and traffic that a graph and a model are predicted to need."""
