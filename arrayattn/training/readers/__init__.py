"""Users' files in, the records of `arrayattn.training.data` out. Nothing here imports torch."""
