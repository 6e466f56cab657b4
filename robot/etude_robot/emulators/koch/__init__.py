"""The Koch emulator: Dynamixel buses, servos and the simulated scene."""
