"""Reward models and the success detector."""
