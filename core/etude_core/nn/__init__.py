"""Shared torch modules and checkpoints. No other core package imports torch."""
