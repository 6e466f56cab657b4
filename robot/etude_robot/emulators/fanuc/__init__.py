"""The FANUC controller emulator: Stream Motion and RMI."""
