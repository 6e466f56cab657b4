"""Typed records that are stored on disk and sent between processes."""
