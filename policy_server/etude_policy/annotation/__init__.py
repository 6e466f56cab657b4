"""Automatic annotation of instructions with object crops."""
