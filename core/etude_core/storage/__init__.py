"""The workspace and its file formats."""
