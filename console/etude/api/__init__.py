"""The implementation of the names that `etude` exports. Import them from `etude`."""
