"""Any Gymnasium environment as a robot, for `etude demo --env`."""
