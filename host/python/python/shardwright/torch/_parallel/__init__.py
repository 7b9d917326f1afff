"""Any layout of a transformers model, with the bits of one process. `start.py` is the way in."""
