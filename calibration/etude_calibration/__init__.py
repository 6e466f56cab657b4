"""Measuring a rig: joints, servo IDs, ports, cameras and latency."""
