"""What decoding remembers between calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Backend


class _Tokens(NamedTuple):
    """Tokens start to stop along axis 2 of a buffer. Only the part past `stop` is ever written."""

    buffer: Array
    start: int
    stop: int

    def view(self) -> Array:
        return self.buffer[:, :, self.start : self.stop, :]


class Gaps(NamedTuple):
    """Of a cache that has dropped keys which a rule hides."""

    whole_from: int  # it holds every token from this position on
    shortest: int  # the least length that it can go back to, since earlier queries may see them


class Cache:
    """Named runs of tokens that grow in amortised constant time, and named arrays of fixed size."""

    def __init__(self, horizon: int | None) -> None:
        self.horizon = horizon
        self.length = 0  # tokens before the current call
        self.runs: dict[str, _Tokens] = {}
        self.fixed: dict[str, Array] = {}  # like the runs, each has a batch axis first
        self.summed = False  # whether tokens have gone into sums, from which none can be taken
        self.in_numpy = False  # whatever library the calls come from
        self.gaps: Gaps | None = None
        self.next_review = 0  # the length from which to look again for keys to drop

    def draft(self) -> "Cache":
        """A cache to take this one's place. Until it does, this one stays whole."""
        draft = Cache(self.horizon)
        draft.length, draft.runs, draft.fixed = self.length, dict(self.runs), dict(self.fixed)
        draft.summed, draft.gaps, draft.next_review = self.summed, self.gaps, self.next_review
        draft.in_numpy = self.in_numpy
        return draft

    def branch(self) -> "Cache":
        """An independent cache. It has no spare room, so it copies before it first writes."""
        branch = self.draft()
        for name, run in self.runs.items():
            branch.runs[name] = _Tokens(run.view(), 0, run.stop - run.start)
        return branch

    def mapped(self, change: Callable[[Array], Array]) -> "Cache":
        """A cache with each array changed, in anything but its tokens."""
        new = self.draft()
        new.runs = {
            name: run._replace(buffer=change(run.buffer)) for name, run in self.runs.items()
        }
        new.fixed = {name: change(x) for name, x in self.fixed.items()}
        return new

    def shortened(self, length: int) -> "Cache":
        """A cache of the first tokens. Like a branch, it leaves alone what a copy may share."""
        new, dropped = self.draft(), self.length - length
        new.length = length
        for name, run in self.runs.items():
            kept = run._replace(stop=max(run.stop - dropped, run.start))
            new.runs[name] = _Tokens(kept.view(), 0, kept.stop - kept.start)
        return new

    def keep_only(self, backend: Backend, places: Array) -> None:
        """Move these tokens of each run to a new buffer. A copy may still hold the old one."""
        for name, run in self.runs.items():
            self.runs[name] = _with_room(backend, backend.xp.take(run.view(), places, axis=2), 1)

    def arrays(self) -> list[Any]:
        return [*(run.buffer for run in self.runs.values()), *self.fixed.values()]

    def held(self, name: str) -> int:
        return self.runs[name].stop - self.runs[name].start if name in self.runs else 0

    def extend(self, backend: Backend, name: str, tokens: Array, keep: int | None = None) -> Array:
        """The run with (B, H, N, D) tokens added. Only its last `keep` stay for the next call."""
        run, count = self.runs.get(name), tokens.shape[2]
        if run is None:
            run = _with_room(backend, tokens[:, :, :0, :], count)
        elif run.stop + count > run.buffer.shape[2]:
            run = _with_room(backend, run.view(), count)
        run = _Tokens(backend.write(run.buffer, run.stop, tokens), run.start, run.stop + count)
        extended = run.view()
        if keep is not None:
            run = run._replace(start=max(run.start, run.stop - keep))
            if run.buffer.shape[2] > _capacity(2 * keep + 1):
                run = _with_room(backend, run.view(), 1)
        self.runs[name] = run
        return extended

    def extend_mask(
        self, backend: Backend, key_mask: Array | None, keys: Array, keep: int | None = None
    ) -> Array | None:
        """The mask of all held `keys`, given that of the new ones. None until a call has one."""
        if key_mask is None and "key_mask" not in self.runs:
            return None
        # Tokens that came without a mask are real.
        unmarked = keys.shape[2] - self.held("key_mask")
        if key_mask is not None:
            unmarked -= key_mask.shape[1]
        xp, device = backend.xp, backend.device(keys)
        new = xp.ones((keys.shape[0], unmarked), dtype=xp.bool, device=device)
        if key_mask is not None:
            new = xp.concat([new, key_mask], axis=1)
        return self.extend(backend, "key_mask", new[:, None, :, None], keep)[:, 0, :, 0]


def _capacity(tokens: int) -> int:
    return tokens + tokens // 2 + 8


def _with_room(backend: Backend, tokens: Array, count: int) -> _Tokens:
    """A copy of the tokens with room for `count` more, and some to spare."""
    batch, heads, held, width = tokens.shape
    shape = (batch, heads, _capacity(held + count), width)
    buffer = backend.xp.zeros(shape, dtype=tokens.dtype, device=backend.device(tokens))
    return _Tokens(backend.write(buffer, 0, tokens) if held else buffer, 0, held)
