"""The workcell simulation that the FANUC and Flexiv emulators share."""
