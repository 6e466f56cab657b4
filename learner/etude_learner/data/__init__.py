"""Episode loading, transitions and replay buffers."""
