"""Chunked prefill: one prompt, read a chunk at a time, from wherever the prefix cache ends."""

from specjax.core import State
from specjax.engine.model_runner import ALL, ModelRunner
from specjax.engine.packing import Shape
from specjax.engine.prefix_cache import PrefixCache
from specjax.engine.tokenizing import TokenizedRequest


class PendingPrefill:
    """A prompt on its way to a batch of the given shape. `load` is that of `wants_draft`.

    Attributes:
        chunks_left: How many chunks are still to be read, by the target's count.
        reused: How many of its tokens the prefix cache had.
    """

    def __init__(
        self,
        runner: ModelRunner,
        cache: PrefixCache,
        request: TokenizedRequest,
        shape: Shape,
        load: int,
    ) -> None:
        self.request, self.shape, self._runner, self._cache = request, shape, runner, cache
        self._prefixes, self.reused = cache.find(request.prompt, shape.prompt)
        self.chunks_left = runner.count_chunks(len(request.prompt), self.reused)
        self._state: State | None = None
        self._with_draft = runner.wants_draft(shape.batch, load)

    @property
    def can_start_late(self) -> bool:
        """Whether `finish_target` would save the first token any time."""
        return self._runner.can_skip_draft and self._with_draft and self.chunks_left > 0

    @property
    def is_finished(self) -> bool:
        """Whether `finish` has been called, so that another request would cost no prefill."""
        return self._state is not None

    def read_chunk(self) -> None:
        """Reads the next chunk, in every model that can go on from a prefix."""
        self._read(self._with_draft, chunks=1)
        self.chunks_left -= 1

    def finish(self) -> State:
        """Reads the rest, and returns the state before the first round, as a batch of one.

        A second call returns the same state, so samples of one prompt share one prefill.
        """
        if self._state is None:
            self._read(self._with_draft)
            self._cache.keep_prompt(self.request.prompt, self._prefixes)
            self._state = self._start(self._with_draft)
            self._prefixes, self.chunks_left = (), 0
        return self._state

    def finish_target(self) -> State:
        """Like `finish`, but leaves the draft model's part to `finish_draft`.

        The state is good for one round, in which it drafts nothing.
        """
        self._read(with_draft=False)
        return self._start(with_draft=False)

    def finish_draft(self, state: State) -> State:
        """Gives the draft model its KV cache, in a state from `finish_target`."""
        return self._runner.with_draft_cache(state, self.finish())

    def _read(self, with_draft: bool, chunks: int = ALL) -> None:
        models = ALL if with_draft else 1
        self._prefixes = self._runner.prefill(
            self.request, self.shape, self._prefixes, chunks, models
        )

    def _start(self, with_draft: bool) -> State:
        one_row = self.shape._replace(batch=1)
        return self._runner.start([self.request], one_row, None, self._prefixes, with_draft)
