"""The Flexiv Rizon 4s, through flexivrdk."""
