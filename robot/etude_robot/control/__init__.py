"""The control loop, the controller and its safety filters."""
