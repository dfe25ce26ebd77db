"""A seeded state machine drives each store, and compares every step with the model."""

from math import inf

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support import KEY, model
from userlock._scope import Scope
from userlock._stores import backend_for, base, memory

# Leases and places end halfway between two ticks, so real time can't tip a comparison.
TICK = 1000


class RedisWorld:
    """Moves time on by moving every stored expiry back."""

    def __init__(self, server):
        self.client = server.client
        self.client.flushall()
        self.store = backend_for(server.url, timeout=20, replicas=0, grace=0, prefix="").open(print)
        self.store._subscriber.close()  # nobody sleeps here

    def advance(self, seconds):
        alive = f"{{{KEY}}}:alive"
        for entry in self.client.zrange(alive, 0, -1):
            self.client.zincrby(alive, -seconds * 1000, entry)
        header, *lines = (self.client.get(KEY) or b"none").splitlines(keepends=True)
        if lines:
            fields = [line.split(b" ", 2) for line in lines]
            lines = [b"%s %d %s" % (a, int(b) - seconds * 1000, c) for a, b, c in fields]
            left = self.client.pttl(KEY) - seconds * 1000
            self.client.set(KEY, header + b"".join(lines))
            self.client.pexpire(KEY, left)

    def take_from_outside(self):
        return bool(self.client.set(KEY, "theirs", nx=True, px=10**9))

    def delete_key(self):
        self.client.delete(KEY)

    def arrives_late(self, request):
        assert isinstance(self.store.acquire(request, True, None), base.Busy)


class MemoryWorld:
    def __init__(self):
        self.now = 0
        self.store = memory.MemoryStore(clock=lambda: self.now)

    def advance(self, seconds):
        self.now += seconds

    def take_from_outside(self):
        if self.store.inspect(KEY).holders:
            return False
        theirs = base.Request(KEY, "theirs", Scope(), "foreign", inf, 0, 7)
        entry = memory._Entry(theirs, ticket=0, since=0, expires=inf, fence=1, claimed=True)
        self.store._entries.setdefault(KEY, []).insert(0, entry)
        return True

    def delete_key(self):
        self.store._entries[KEY] = [e for e in self.store._entries.get(KEY, []) if not e.fence]

    def arrives_late(self, request):
        """A call in one process can't."""


class Machine(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        self.world, self.store = world, world.store
        self.model = model.Model()
        self.requests = {}  # every request ever made, by its counterpart in the model
        self.answers, self.fences = {}, {}  # the last that each has had
        self.open, self.cancelled = [], []
        self.granted = []

    def teardown(self):
        self.store.close()

    def pick(self, index):
        return self.open[index % len(self.open)]

    @rule(
        resources=st.none() | st.frozensets(st.sampled_from("abc"), min_size=1, max_size=2),
        shared=st.booleans(),
        lease=st.sampled_from([1500, 4500]),
        max_waiters=st.sampled_from([64, 64, 2, 0]),
        queue=st.sampled_from([True, True, True, False]),
        copies=st.integers(1, 2),
    )
    def arrive(self, resources, shared, lease, max_waiters, queue, copies):
        ask = model.Ask(resources, shared, lease, max_waiters)
        label = str(len(self.requests))
        token, scope = f"aa-{label}", Scope(resources, shared)
        self.requests[ask] = base.Request(KEY, token, scope, label, lease, max_waiters, 7)
        self.fences[ask] = 0
        self.open.append(ask)
        for _ in range(copies):
            if ask in self.open:
                self.ask_again(self.open.index(ask), queue)

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 9), queue=st.sampled_from([True, True, True, False]))
    def ask_again(self, index, queue):
        ask = self.pick(index)
        request = self.requests[ask]
        was_held, old_fence = ask in self.model.holders and ask.claimed, self.fences[ask]
        answer = self.answers[ask] = self.store.acquire(request, queue, self.answers.get(ask))
        if isinstance(answer, base.Granted):
            outcome, self.fences[ask] = "granted", answer.fence
        else:
            outcome = "full" if answer.queue_full else "busy"
        assert outcome == self.model.acquire(ask, queue)
        if was_held:
            assert answer.fence == old_fence
        elif outcome == "granted":
            assert all(answer.fence > f for other, f in self.granted if model.conflict(ask, other))
            self.granted.append((ask, answer.fence))
        elif outcome == "full" or not queue:
            assert not base.needs_release(answer) and not answer.in_doubt
            self.open.remove(ask)

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 9))
    def renew(self, index):
        ask = self.pick(index)
        renewal = base.Renewal(self.requests[ask], self.fences[ask], ask.lease)
        assert self.store.renew([renewal]) == [self.model.renew(ask)]

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 9), in_doubt=st.booleans(), copies=st.integers(1, 2))
    def release_or_cancel(self, index, in_doubt, copies):
        ask = self.pick(index)
        self.open.remove(ask)
        request = self.requests[ask]
        for _ in range(copies):
            release = base.Release(request, self.fences[ask], in_doubt)
            assert self.store.release([release]) == [self.model.release(ask)]
        if in_doubt:
            self.cancelled.append(request)

    @precondition(lambda self: self.cancelled)
    @rule()
    def acquire_arrives_after_its_cancellation(self):
        self.world.arrives_late(self.cancelled.pop())

    @rule()
    def time_passes(self):
        self.world.advance(TICK)
        self.model.advance(TICK)

    @rule()
    def another_service_takes_or_deletes_the_key(self):
        if self.model.foreign:
            self.key_is_deleted()
        else:
            self.model.foreign = not self.model.holders
            assert self.world.take_from_outside() == self.model.foreign

    @precondition(lambda self: self.model.foreign or len(self.open) > 2)
    @rule()
    def key_is_deleted(self):
        self.world.delete_key()
        self.model.foreign, self.model.holders = False, []

    @invariant()
    def store_matches_model(self):
        state = self.store.inspect(KEY)
        holders = [self.requests[ask].label for ask in self.model.holders]
        assert [each.label for each in state.holders] == ["foreign"] * self.model.foreign + holders
        waiters = [self.requests[ask].label for ask in self.model.waiters]
        assert [each.label for each in state.waiters] == waiters


@pytest.mark.parametrize("kind", ["redis", "memory"])
def test_the_store_follows_the_model(kind, server, monkeypatch):
    monkeypatch.setattr(base, "PLACE_TTL", model.PLACE_TTL)
    run_state_machine_as_test(
        lambda: Machine(RedisWorld(server) if kind == "redis" else MemoryWorld()),
        settings=settings(
            derandomize=True, database=None, deadline=None, max_examples=80, stateful_step_count=60
        ),
    )
