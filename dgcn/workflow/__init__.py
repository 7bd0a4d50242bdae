"""`dgcn.fit` and `dgcn.load`: the commands from Python. Importing this does not import torch."""
