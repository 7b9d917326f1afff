"""Any layout of a transformers model, with the bits of one process. `model.py` is the way in."""
