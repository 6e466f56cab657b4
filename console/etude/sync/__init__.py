"""Workspace synchronization between a robot and its host."""
