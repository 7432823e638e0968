"""Attention layers. Import `arrayattn.layers.torch` or `arrayattn.layers.mlx`."""

from arrayattn.layers._base import BoundCall

__all__ = ["BoundCall"]
