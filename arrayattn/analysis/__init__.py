"""Tools to see what attention does. They take any backend's arrays and give the same kind back."""

from arrayattn.analysis import plots
from arrayattn.analysis._filters import (
    Curve,
    agf_polynomial,
    frequency_response,
    high_frequency_share,
    token_similarity,
)
from arrayattn.analysis._pca import (
    KernelPCA,
    ProjectionError,
    kernel_pca,
    linear_cka,
    matched_cosine,
    projection_error,
)
from arrayattn.analysis._pursuit import Decomposition, principal_component_pursuit
from arrayattn.analysis._rfa import HeadSummary, LagProfile, lag_profile, rfa_heads
from arrayattn.analysis._tiles import VisitedTiles, visited_tiles
from arrayattn.analysis._weights import attention_weights

__all__ = [
    "Curve",
    "Decomposition",
    "HeadSummary",
    "KernelPCA",
    "LagProfile",
    "ProjectionError",
    "VisitedTiles",
    "agf_polynomial",
    "attention_weights",
    "frequency_response",
    "high_frequency_share",
    "kernel_pca",
    "lag_profile",
    "linear_cka",
    "matched_cosine",
    "plots",
    "principal_component_pursuit",
    "projection_error",
    "rfa_heads",
    "token_similarity",
    "visited_tiles",
]
