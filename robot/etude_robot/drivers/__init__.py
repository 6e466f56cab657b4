"""Hardware drivers, one package for each kind of arm."""
