"""Free-running cameras, each read by a background thread."""
