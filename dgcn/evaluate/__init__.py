"""`python -m dgcn.evaluate`: a trained run's scores on the labelled vertices that it has not seen."""
