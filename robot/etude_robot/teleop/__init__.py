"""Teleoperation by keyboard, gamepad and SpaceMouse."""
