"""How each ATen operation runs on parts. A file serves one kind of operation."""
