"""Messages, their encoding, and the sockets that carry them."""
