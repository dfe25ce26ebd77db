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
from userlock._stores.redis.format import marker_key

# Leases and places end halfway between two ticks, so real time can't tip a comparison.
TICK = 1000
MARKER = marker_key("", 0).encode()


class RedisWorld:
    """Moves time on by moving every stored expiry back."""

    has_grace = True

    def __init__(self, promoted):
        self.client = promoted.client
        self._backend = backend_for(promoted.url, timeout=20, replicas=0, grace=600, prefix="")
        self.store = None
        self.replace_primary({})
        self.end_grace()

    def copy_data(self):
        keys = self.client.scan_iter()
        return {key: (self.client.pttl(key), self.client.dump(key)) for key in keys}

    def replace_primary(self, data):
        """A promoted server without a marker is a new primary to a process that did not know it."""
        self.client.flushall()
        for key in data.keys() - {MARKER}:
            self.client.restore(key, *data[key])
        self._reconnect()

    def end_grace(self):
        name, *_ = self.client.get(MARKER).split()
        self.client.set(MARKER, name + b" 1 2")
        self._reconnect()

    def _reconnect(self):
        if self.store:
            self.store.close()
        self.store = self._backend.open(print)
        self.store._subscriber.close()  # nobody sleeps here
        self.store.inspect(KEY)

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
    has_grace = False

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
        self.world = world
        self.model = model.Model()
        self.requests = {}  # every request ever made, by its counterpart in the model
        self.answers, self.fences = {}, {}  # the last that each has had
        self.open, self.cancelled = [], []
        self.granted = []
        self.replica = None  # the world's data and the model's, when replication stopped

    @property
    def store(self):
        return self.world.store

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
        was_held, old_fence = self.model.is_held(ask), self.fences[ask]
        answer = self.answers[ask] = self.store.acquire(request, queue, self.answers.get(ask))
        if isinstance(answer, base.Granted):
            outcome, self.fences[ask] = "granted", answer.fence
        else:
            outcome = "full" if answer.queue_full else "busy" if answer.is_queued else "left"
            assert (answer.grace is not None) == self.model.in_grace
        assert outcome == self.model.acquire(ask, queue)
        if outcome == "granted" and was_held:
            assert answer.fence == old_fence
        elif outcome == "granted":
            assert all(answer.fence > f for other, f in self.granted if model.conflict(ask, other))
            self.granted.append((ask, answer.fence))
        elif outcome != "busy":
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

    @precondition(lambda self: self.world.has_grace and self.open and not self.replica)
    @rule()
    def replication_stops(self):
        self.replica = self.world.copy_data(), self.model.data.copy()

    @precondition(lambda self: self.world.has_grace and self.granted)
    @rule()
    def primary_restarts_or_is_replaced_by_its_replica(self):
        theirs, ours = self.replica or ({}, model.Data())
        self.world.replace_primary(theirs)
        self.model.replace_primary(ours)
        self.replica, self.cancelled = None, []

    @precondition(lambda self: self.world.has_grace and len(self.open) > 1)
    @rule(order=st.randoms(use_true_random=False), releases_first=st.booleans())
    def failover_amid_a_hand_over(self, order, releases_first):
        """The single rules would seldom come in such an order."""
        if self.model.in_grace:
            self.grace_ends()
        self.everybody_asks_again()
        self.replication_stops()
        if self.open:
            self.release_or_cancel(0, in_doubt=False, copies=1)
        self.everybody_asks_again()
        self.primary_restarts_or_is_replaced_by_its_replica()
        if self.open and releases_first:
            self.release_or_cancel(0, in_doubt=False, copies=1)
        self.holders_reclaim(order, copies=1)
        self.everybody_asks_again()

    def everybody_asks_again(self):
        for ask in self.open[:]:
            self.ask_again(self.open.index(ask), queue=True)

    @precondition(lambda self: self.model.in_grace)
    @rule()
    def grace_ends(self):
        self.world.end_grace()
        self.model.in_grace = False

    @precondition(lambda self: self.world.has_grace and self.granted)
    @rule(order=st.randoms(use_true_random=False), copies=st.integers(1, 2))
    def holders_reclaim(self, order, copies):
        """Those that have been released meanwhile stand for reclaims that were overtaken."""
        asks = [ask for ask in self.requests if ask in [*self.open, *self.model.released_in_grace]]
        for ask in order.sample(asks, len(asks)) * copies:
            if ask.fence:
                renewal = base.Renewal(self.requests[ask], self.fences[ask], ask.lease)
                (answer,) = self.store.reclaim([renewal])
                assert answer is not None and bool(answer) == self.model.reclaim(ask)

    @rule()
    def time_passes(self):
        self.replica = None  # it has caught up
        self.world.advance(TICK)
        self.model.advance(TICK)

    @rule()
    def another_service_takes_or_deletes_the_key(self):
        if self.model.data.foreign:
            self.key_is_deleted()
        else:
            self.model.data.foreign = not self.model.holders
            assert self.world.take_from_outside() == self.model.data.foreign

    @precondition(lambda self: self.model.data.foreign or len(self.open) > 2)
    @rule()
    def key_is_deleted(self):
        self.world.delete_key()
        self.model.forget(self.model.holders)
        self.model.data.foreign, self.replica = False, None

    @invariant()
    def store_matches_model(self):
        state = self.store.inspect(KEY)
        holders = [self.requests[ask].label for ask in self.model.holders]
        foreign = ["foreign"] * self.model.data.foreign
        assert [each.label for each in state.holders] == foreign + holders
        waiters = [self.requests[ask].label for ask in self.model.waiters]
        assert [each.label for each in state.waiters] == waiters


@pytest.mark.parametrize("kind", ["redis", "memory"])
def test_the_store_follows_the_model(kind, own_server, monkeypatch):
    own_server.promote()
    monkeypatch.setattr(base, "PLACE_TTL", model.PLACE_TTL)
    run_state_machine_as_test(
        lambda: Machine(RedisWorld(own_server) if kind == "redis" else MemoryWorld()),
        settings=settings(
            derandomize=True, database=None, deadline=None, max_examples=80, stateful_step_count=60
        ),
    )
