"""Episode tracking and recording."""
