"""Terminal and web displays, and input devices."""
