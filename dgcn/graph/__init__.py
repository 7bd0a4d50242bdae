"""A graph spread over a grid, and the view of it that layers take."""
