"""The FANUC LR Mate 200iD/7L, through Stream Motion and RMI."""
