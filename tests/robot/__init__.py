"""Tests of `etude_robot`."""
