"""Tests of `etude_core`."""
