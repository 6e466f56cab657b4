"""The policy network and the server that turns observations into action chunks."""
