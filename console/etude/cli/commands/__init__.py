"""One module for each command, with a `run(arguments)`. Only the one that is asked for is imported."""
