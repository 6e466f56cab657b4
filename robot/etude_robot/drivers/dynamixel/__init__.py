"""Dynamixel X-series servos on protocol 2.0."""
