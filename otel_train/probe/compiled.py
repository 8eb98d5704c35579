"""How a hook reports from inside code that Dynamo is tracing, without a break or a recompile.

Such a hook cannot call out, and Dynamo guards on whatever it reads: a counter or a list would
recompile at every step. So it links a new Post in front of the last one, whose type is all that
is guarded. Dynamo replays that write after each run. The next untraced hook takes the chain, and
does for each post what its hook would have done.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from otel_train.probe.compat import private

Handler = Callable[..., object]


class Post:
    """A call that a traced hook has left for the next untraced one to make."""

    def __init__(
        self, handler: Handler, payload: tuple[Any, ...], in_forward: bool, earlier: Post | None
    ) -> None:
        self.handler = handler
        self.payload = payload
        self.in_forward = in_forward
        self.earlier = earlier


class CompiledEventQueue:
    """Compiled code posts to it, and the training thread takes the posts."""

    def __init__(self) -> None:
        self.latest = Post(tuple, (), False, None)  # the first is never taken
        self.has_news = False
        # A flag and no post, or a model that only ever infers would grow the chain for good.
        self.evaluated = False

    def post(self, handler: Handler, *payload: Any) -> None:
        private.write_while_traced(_link, self, handler, payload, False)

    def post_forward(self, handler: Handler, *payload: Any) -> None:
        """Post the beginning or the end of a forward, to which the time then goes."""
        private.write_while_traced(_link, self, handler, payload, True)

    def post_eval(self) -> None:
        private.write_while_traced(_flag, self)

    def take(self) -> tuple[list[tuple[Handler, tuple[Any, ...]]], set[str]]:
        """The posts in their order, and the phases that have run."""
        self.has_news = False
        phases, self.evaluated = {"eval"} if self.evaluated else set(), False
        posts, post = [], self.latest
        # Each is emptied, since running compiled code may still link its next post to it.
        while (earlier := post.earlier) is not None:
            posts.append((post.handler, post.payload))
            if post.in_forward:
                phases.add("forward")
            post.earlier, post.payload = None, ()
            post = earlier
        return posts[::-1], phases


def _link(
    queue: CompiledEventQueue, handler: Handler, payload: tuple[Any, ...], in_forward: bool
) -> None:
    queue.latest = Post(handler, payload, in_forward, queue.latest)
    queue.has_news = True


def _flag(queue: CompiledEventQueue) -> None:
    queue.evaluated = queue.has_news = True
