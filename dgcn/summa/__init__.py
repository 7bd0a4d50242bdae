"""The distributed adjacency and the schedules that multiply by it."""
