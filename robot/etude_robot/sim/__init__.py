"""Simulated arms. Their hidden state reaches scripted demonstrators and success labels only."""
