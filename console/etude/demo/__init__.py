"""`etude demo`: the whole pipeline on a simulated arm."""
