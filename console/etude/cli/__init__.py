"""The command line: argument parsing, output and commands."""
