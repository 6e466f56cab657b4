"""Protocols that serve a policy to external clients."""
