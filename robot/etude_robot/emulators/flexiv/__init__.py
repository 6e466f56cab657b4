"""The Flexiv emulator and its proxy for flexivrdk."""
