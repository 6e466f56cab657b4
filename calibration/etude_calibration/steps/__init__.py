"""The steps of `etude calibrate`: each runs a measurement and stores its result in the workspace."""
