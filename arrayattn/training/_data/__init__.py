"""The four kinds of data, checked and held in memory or mapped from disk. No torch."""

from arrayattn.training._data.cases import (
    REGRESSION_ADVICE,
    Images,
    Labels,
    Series,
    channels_last,
    kind_of_case,
)
from arrayattn.training._data.common import (
    MAX_LENGTH,
    MAX_MAGNITUDE,
    Array,
    Data,
    by_name,
    is_path,
    listing,
    plain_times,
    spill,
    spread,
    zones_of,
)
from arrayattn.training._data.corpus import Corpus
from arrayattn.training._data.observations import Observations

__all__ = [
    "MAX_LENGTH",
    "MAX_MAGNITUDE",
    "REGRESSION_ADVICE",
    "Array",
    "Corpus",
    "Data",
    "Images",
    "Labels",
    "Observations",
    "Series",
    "by_name",
    "channels_last",
    "is_path",
    "kind_of_case",
    "listing",
    "plain_times",
    "spill",
    "spread",
    "zones_of",
]
