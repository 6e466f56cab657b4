"""Base policies: frozen external policies whose action chunks Etude corrects."""
