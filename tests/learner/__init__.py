"""Tests of `etude_learner`."""
