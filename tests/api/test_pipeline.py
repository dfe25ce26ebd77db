from dataclasses import dataclass, replace

import pytest

from tests.support import OTHER, USER, is_free, was_granted
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout, LockUsageError, User, locking, read_only
from userlock.pipeline import LockBehavior, Pipeline, UnknownCommand


@dataclass
class Buy:
    user: object = USER
    to: object = OTHER


@read_only
class Look(Buy):
    pass


class LookAndTouch(Look):
    pass


@locking(resources={"mail"}, label="mail")
class Mail(Buy):
    pass


@pytest.fixture
def locks(url, connect):
    return connect(url, wait=0)


@pytest.fixture
def lock(locks):
    return LockBehavior(locks, user=lambda command: command.user)


def pipeline_of(*behaviors, **handlers):
    pipeline = Pipeline(behaviors)
    for name, handler in handlers.items():
        pipeline.handler(globals()[name])(handler)
    return pipeline


def test_behaviors_run_in_order_and_only_the_later_ones_under_the_lock(locks, lock):
    def note(command, call_next):
        return [locks.current() is not None, *call_next(command)]

    def buy(command):
        return [locks.inspect(USER).holders[0].label]

    assert pipeline_of(note, lock, note, Buy=buy).send(Buy()) == [False, True, "buy"]
    assert is_free(locks)


def test_a_rejected_anonymous_or_read_only_command_passes_a_busy_user(locks, lock):
    def login(command, call_next):
        return call_next(command) if command.to else "rejected"

    pipeline = pipeline_of(login, lock, Buy=lambda _: "ran", Look=lambda _: "ran")
    with Holder(locks):
        assert pipeline.send(Buy(to=None)) == "rejected"
        assert pipeline.send(Buy(user=None)) == pipeline.send(Look()) == "ran"
        with pytest.raises(LockTimeout):
            pipeline.send(Buy())


@pytest.mark.needs_scopes
def test_markers_count_on_the_command_and_the_handler_and_the_handlers_win(locks, lock):
    @locking(shared=True, label="inbox", also=lambda command: [command.to])
    def inbox(command):
        (holder,) = locks.inspect(OTHER).holders
        return holder.label, holder.resources, holder.shared, locks.current().user

    def hide_call_next(command, call_next):
        return lock(command, lambda command: call_next(command))

    for behavior in (lock, hide_call_next):
        result = pipeline_of(behavior, Mail=inbox).send(Mail())
        assert result == ("inbox", {"mail"}, True, User(*USER))


def test_an_anonymous_command_is_not_asked_for_further_users(lock):
    gift = locking(also=lambda command: 1 / 0)(lambda command: "ran")
    assert pipeline_of(lock, Buy=gift).send(Buy(user=None)) == "ran"


def test_the_behavior_alone(locks, lock):
    assert lock(Buy(), lambda _: locks.inspect(USER).holders[0].label) == "Buy"
    assert lock(Look(), lambda _: locks.current()) is None
    assert lock(Buy(), read_only(lambda _: locks.current())) is None
    assert lock(LookAndTouch(), lambda _: locks.current().locked)


def test_a_read_only_handler_does_not_excuse_what_it_dispatches(locks, lock):
    forward = read_only(lambda command: lock(command, lambda _: locks.current().locked))
    assert pipeline_of(lock, Buy=forward).send(Buy())


def test_only_its_own_refusal_goes_to_the_hook(locks):
    lock = LockBehavior(locks, user=lambda c: c.user, on_refusal=lambda c, error: type(error))
    pipeline = pipeline_of(lock, Buy=lambda command: visit(locks, OTHER))
    with Holder(locks, OTHER):
        assert pipeline.send(Buy(user=OTHER)) is LockTimeout
        with pytest.raises(LockTimeout):
            pipeline.send(Buy())
    assert is_free(locks)


def test_a_generator_is_locked_to_its_end_and_the_next_command_is_a_stranger(locks, lock):
    def replies(command):
        answer = yield locks.current().locked
        yield answer

    pipeline = pipeline_of(lock, Buy=replies)
    stream = pipeline.send(Buy())
    with pytest.raises(LockTimeout):
        pipeline.send(Buy())
    assert (next(stream), stream.send("echo"), list(stream)) == (True, "echo", [])
    pipeline.send(Buy())  # dropped unread
    assert is_free(locks)


def test_a_handler_may_send_further_commands(locks, lock):
    pipeline = pipeline_of(lock, Mail=lambda _: locks.current().fence)
    pipeline.handler(Buy)(lambda _: pipeline.send(Mail()) == locks.current().fence)
    assert pipeline.send(Buy())


def test_a_command_may_be_replaced_by_one_of_its_class_only(lock):
    handlers = {"Buy": lambda command: command.to, "Look": lambda _: None}
    readdress = pipeline_of(lambda c, call_next: call_next(replace(c, to=7)), **handlers)
    assert readdress.send(Buy()) == 7
    swap = pipeline_of(lock, lambda _, call_next: call_next(Buy()), **handlers)
    with pytest.raises(LockUsageError, match="replaced a Look with a Buy"):
        swap.send(Look())


def test_mistakes_are_named(locks, lock):
    async def later(command):
        pass

    pipeline = pipeline_of(lock, Buy=lambda command: later(command))
    with pytest.raises(UnknownCommand, match="Look has no handler"):
        pipeline.send(Look())
    with pytest.raises(LockUsageError, match=r"Buy is handled by .* already"):
        pipeline.handler(Buy)(print)
    with pytest.raises(LockUsageError, match="is not a class"):
        pipeline.handler(print)
    with pytest.raises(LockUsageError, match="blocking callable"):
        pipeline.handler(Mail)(later)
    with pytest.raises(LockUsageError, match="must not be async"):
        pipeline.send(Buy())
    with pytest.raises(LockUsageError, match="user must be"):
        LockBehavior(locks, user="user")


def test_audit(lock):
    handlers = dict.fromkeys(["Buy", "Look", "LookAndTouch", "Mail"], print)
    assert pipeline_of(lock, **handlers).audit() == [
        ("Buy", "locked"),
        ("Look", "read-only"),
        ("LookAndTouch", "locked"),
        ("Mail", "scoped"),
    ]
    assert pipeline_of(Buy=print).audit() == [("Buy", "unlocked")]


def test_markers_count_behind_a_behavior_that_goes_on_later_or_elsewhere(locks, lock):
    def later(command, call_next):
        yield call_next(command)

    def elsewhere(command, call_next):
        return [Task(call_next, command).result()]

    gift = locking(also=lambda command: [command.to])(lambda _: locks.require(OTHER).locked)
    for behavior in (later, elsewhere):
        assert list(pipeline_of(behavior, lock, Look=gift).send(Look())) == [True]


def test_a_subclass_keeps_further_users_and_no_other_marker(locks, lock):
    @locking(also=lambda command: [command.to], shared=True)
    class Gift(Buy):
        pass

    assert lock(type("Wrapped", (Gift,), {})(), lambda _: was_granted(locks.require(OTHER)))


def test_a_command_sent_by_a_handler_raises_its_refusal(locks):
    lock = LockBehavior(locks, user=lambda c: c.user, on_refusal=lambda *_: "try again")
    pipeline = pipeline_of(lock, Mail=print)
    pipeline.handler(Buy)(lambda _: pipeline.send(Mail(user=OTHER)))
    with Holder(locks, OTHER), pytest.raises(LockTimeout):
        pipeline.send(Buy())
