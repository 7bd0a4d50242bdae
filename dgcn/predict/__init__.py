"""`dgcn predict`: exact full-graph inference with a trained run."""
