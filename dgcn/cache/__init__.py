"""`dgcn cache`: what the cache holds, and removing it."""
