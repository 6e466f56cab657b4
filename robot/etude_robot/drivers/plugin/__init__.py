"""Arms, teleoperators and cameras whose drivers are plugins: LeRobot's, or a class of the user's."""
