"""What the FANUC and Flexiv arms share. Units are mm, degrees, newtons and seconds, as on their pendants."""
