"""Run folders, checkpoints and weights, for the commands that write and read them."""
