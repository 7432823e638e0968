"""Attention layers. Import `arrayattn.layers.torch` or `arrayattn.layers.mlx`."""
