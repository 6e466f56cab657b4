"""End-to-end tests, which launch Etude's processes."""
