"""Caps the timeouts of requests to the Hugging Face hub."""

import os

MAX_HUB_TIMEOUT_S = 2_000_000  # the hub's HTTP client overflows beyond 2**31 ms when it opens a connection


def limit_hub_timeouts() -> None:
    """Cap the hub's timeouts, which mirrors tell users to set to huge values. Call it before any request."""
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if getattr(constants, name) > MAX_HUB_TIMEOUT_S:
            setattr(constants, name, MAX_HUB_TIMEOUT_S)
            os.environ[name] = str(MAX_HUB_TIMEOUT_S)  # for child processes
