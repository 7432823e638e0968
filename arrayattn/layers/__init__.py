"""Attention layers. Import `arrayattn.layers.torch` or `arrayattn.layers.mlx`."""

from arrayattn.layers._base import BoundCall
from arrayattn.layers._operands import PerFeature, PerToken
from arrayattn.layers._plugins import read_plugins

__all__ = ["BoundCall", "PerFeature", "PerToken", "read_plugins"]
