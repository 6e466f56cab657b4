"""Examples of how to use and extend Etude."""
