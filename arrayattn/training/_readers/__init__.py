"""Users' files in, the records of `arrayattn.training._data` out. Nothing here imports torch."""
