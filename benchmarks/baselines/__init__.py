"""Scripts that run LeRobot and openpi under their own Python interpreters."""
