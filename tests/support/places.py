"""What a process keeps of its waiters' places."""

import time
from math import inf

from userlock._stores.redis.keep_alives import interval

from . import until


def places_of(locks):
    return [*locks._manager().store._keep_alives.places.copy().values()]


def until_asleep(locks):
    """Until the one waiter sleeps, is sure to hear its wake-up, and has no keep-alive coming."""
    keep_alives = locks._manager().store._keep_alives

    def is_settled(kept):
        is_quiet = keep_alives.due(kept) > time.monotonic() + interval() / 2
        is_listening = kept.kept_at > keep_alives._subscribed_at
        # The keep-alive thread may have woken a waiter that has not run yet.
        is_asleep = kept.recheck_at < inf and kept.waiter.is_asleep and not kept.is_asking
        return is_quiet and is_listening and is_asleep and kept

    return until(lambda: next(filter(None, map(is_settled, places_of(locks))), None))
