"""Records, input conversion, status codes and the rounding model."""
