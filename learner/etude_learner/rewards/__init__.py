"""Corrections that the learner applies to the reward model's output."""
