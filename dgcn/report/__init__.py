"""`dgcn report`: runs side by side, as one HTML page and one CSV file."""
