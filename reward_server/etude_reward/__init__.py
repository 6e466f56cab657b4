"""The reward models, their training and the reward server."""
