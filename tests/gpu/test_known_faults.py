"""Every case of the faults that kernels for recurrences have had, on the GPUs' kernels."""

import pytest

from tests.states.test_known_faults import *  # noqa: F403

pytestmark = pytest.mark.exhaustive
