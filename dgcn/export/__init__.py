"""`python -m dgcn.export`: a folder that scores a graph with PyG alone."""
