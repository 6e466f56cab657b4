"""Commands, cameras and scene elements that all emulators share."""
