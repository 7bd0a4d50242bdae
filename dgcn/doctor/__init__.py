"""`dgcn doctor`: what each rank of a job has, and how fast its links are."""
