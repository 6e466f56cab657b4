"""Inspects, edits and prunes a workspace."""
