"""The length of a season, for the seasonal baseline."""

import numpy as np

from arrayattn.training._data import Observations
from arrayattn.training._tasks.scaling import mean_and_deviation, typical_gap

_DAY = 86_400
_MONTH = 30.44 * _DAY
_LONGEST_SEASON = 400  # that is searched for
_SEARCHED_VALUES = 20_000


def usual_season(data: Observations, targets: list[int] | None) -> int:
    """The rows in a day, a week or a year. Without dates, the lag that repeats the values best."""
    gap = typical_gap(data.gaps())
    if data.dated and gap >= 1:
        if gap >= 1.1 * _DAY:
            return max(1, round(12 * _MONTH / gap))
        period, steps = (7 * _DAY, 7) if gap > 0.9 * _DAY else (_DAY, round(_DAY / gap))
        stamps = data.wall_stamps(slice(None))
        periods = (stamps - stamps[0]) / np.timedelta64(period, "s")
        # A day may have only its office hours, and a week only its working days.
        return len(np.unique(np.round(periods * steps) % steps)) if np.ptp(periods) >= 1 else steps
    values = data.values[:, targets or slice(None)]
    rows = max(_SEARCHED_VALUES // values.shape[1], 3 * _LONGEST_SEASON)
    values, places = (values / mean_and_deviation(values)[1])[:rows], data.places[:rows]
    errors = {1: np.inf}
    for lag in range(2, min(places.max() // 3, _LONGEST_SEASON) + 1):
        squares = (values[lag:] - values[:-lag])[places[lag:] >= lag] ** 2
        errors[lag] = np.inf if np.isnan(squares).all() else float(np.nanmean(squares))
    # A season's multiples repeat as well as it does, so the shortest near the best wins.
    least = min(errors.values())
    return next(lag for lag, error in errors.items() if error <= 1.1 * least + 1e-9)
