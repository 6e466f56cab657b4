"""Koch v1.1 arms. Joint values are in LeRobot's units: -100 to 100, and 0 to 100 for the gripper."""
