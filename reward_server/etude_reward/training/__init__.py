"""Trainers of the reward models."""
