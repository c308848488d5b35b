"""NUTS as an expert would run it: from many starts, in good coordinates, and again until it converges."""
