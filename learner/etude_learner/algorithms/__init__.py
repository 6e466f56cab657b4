"""IQL, SAC, flow behavior cloning and their critics."""
