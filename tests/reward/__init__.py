"""Tests of `etude_reward`."""
