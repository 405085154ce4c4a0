"""Energy minimisation by graph cuts. Worker processes import it, so it must not import torch."""
