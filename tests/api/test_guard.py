"""Contract: the decorator and the markers."""

import functools
import inspect

import pytest

from tests.support import OTHER, USER, was_granted
from tests.support.actors import Holder
from tests.support.decorators import passing_through
from userlock import LockTimeout, LockUsageError, User, UserLock, locking, read_only


@pytest.fixture
def locks(url, connect):
    return connect(url, region="KR", identify=lambda: USER)


def test_user_from_a_callable(locks):
    @locks.guard(user=lambda request, **_: request.get("user"))
    def buy(request, *, item):
        return item, locks.current().user, locks.current().locked

    assert buy({"user": ("US", 7)}, item="sword") == ("sword", User("US", 7), True)
    assert buy({}, item="sword") == ("sword", None, False)


def test_user_from_a_parameter_however_it_is_passed(locks):
    @locks.guard(user="character_id")
    def sell(item, character_id=0):
        return locks.current().user.id

    assert [sell("a", 5), sell("a", character_id=6), sell("a")] == ["5", "6", "0"]
    with pytest.raises(LockUsageError, match="character_id=None"):
        sell("a", None)
    with pytest.raises(TypeError):
        sell()


def test_user_from_identify(locks):
    for guard in (locks.guard, locks.guard(), locks.guard(wait=1)):
        assert guard(lambda item: locks.current().user)("sword") == User(*USER)


def test_mistakes_are_refused_when_decorating(locks):
    with pytest.raises(LockUsageError, match="identify"):
        UserLock("memory://").guard(lambda: None)
    for name in ("nobody", "rest"):
        with pytest.raises(LockUsageError, match=name):
            locks.guard(user=name)(lambda user, *rest: None)
    with pytest.raises(LockUsageError, match="user"):
        locks.guard(user=USER)
    for not_a_function in ("character_id", dict):
        with pytest.raises(LockUsageError, match="wraps a function"):
            locks.guard(not_a_function)


def test_async_is_refused(locks):
    async def coroutine():
        pass

    async def stream():
        yield

    class Endpoint:
        async def __call__(self):
            pass

    for handler in (coroutine, stream, Endpoint(), functools.partial(coroutine)):
        with pytest.raises(LockUsageError, match="async"):
            locks.guard(handler)
    for handler in (coroutine, stream):
        hidden = locks.guard(passing_through(handler))
        with pytest.raises(LockUsageError, match="async"):
            hidden()


def test_signature_name_and_label_are_kept(locks):
    def buy(item: str, *, count: int = 1) -> str:
        """Buys."""
        return locks.inspect(USER).holders[0].label

    guarded = locks.guard(buy)
    assert (guarded.__name__, guarded.__doc__) == ("buy", "Buys.")
    assert inspect.signature(guarded) == inspect.signature(buy)
    assert guarded("sword") == "buy"
    assert locks.guard(label="shop")(buy)("sword") == "shop"


def test_methods(locks):
    class Shop:
        @locks.guard(user="who")
        def buy(self, who):
            return self, locks.inspect(who).holders[0].label

        @locks.guard(user="who")
        def browse(self, who):
            yield self, locks.current().user.id

        @locks.guard(user="who")
        @classmethod
        def refund(cls, who):
            return cls, locks.current().user.id

        @locks.guard(user="who")
        @staticmethod
        def tip(who):
            return locks.current().user.id

    shop = Shop()
    assert shop.buy(1) == (shop, "Shop.buy")
    assert list(shop.browse(2)) == [(shop, "2")]
    assert (shop.refund(3), shop.tip(4)) == ((Shop, "3"), "4")


def test_a_handler_runs_at_most_once(locks):
    runs = []

    @locks.guard(on_unavailable="retry", wait=0.05)
    def buy():
        runs.append(1)
        raise LockTimeout("from deeper down")

    with Holder(locks), pytest.raises(LockTimeout, match="busy"):
        buy()
    assert runs == []
    with pytest.raises(LockTimeout, match="deeper"):
        buy()
    assert runs == [1]


@pytest.mark.parametrize("above", [False, True])
def test_markers_count_above_and_below_the_guard(locks, above):
    def decorate(marker, function):
        guard = locks.guard(wait=60)
        return marker(guard(function)) if above else guard(marker(function))

    look = decorate(read_only, lambda: locks.current())
    stream = decorate(read_only, lambda: (yield locks.current()))
    buy = decorate(locking(wait=0, label="quick"), lambda: None)
    with Holder(locks):
        assert look() is None
        assert list(stream()) == [None]
        with pytest.raises(LockTimeout) as caught:
            buy()
    assert caught.value.label == "quick"


def test_a_read_only_handler_needs_no_user():
    assert UserLock("memory://").guard(read_only(lambda: "news"))() == "news"


def test_subclasses_do_not_inherit_read_only(locks):
    @read_only
    class Look:
        def __call__(self):
            return locks.current()

    class LookAndTake(Look):
        pass

    assert locks.guard(Look())() is None
    assert was_granted(locks.guard(LookAndTake())())


def test_stacked_markers(locks):
    buy = locks.guard(locking(label="outer")(locking(wait=0, label="inner")(lambda: None)))
    with Holder(locks), pytest.raises(LockTimeout) as caught:
        buy()
    assert caught.value.label == "outer"
    with pytest.raises(LockUsageError, match="both"):
        read_only(buy)
    with pytest.raises(LockUsageError, match="marked"):
        read_only(len)


def test_on_refusal_answers_only_for_a_call_that_has_done_nothing(locks):
    def later(error, who, then=None):
        return type(error), who, then

    @locks.guard(user="who", wait=0, on_refusal=later)
    def buy(who, then=None):
        return then() if then else "bought"

    assert buy(USER) == "bought"
    with Holder(locks, OTHER):
        assert buy(OTHER, then=7) == (LockTimeout, OTHER, 7)
        for inner in (lambda: buy(OTHER), lambda: locks.hold(OTHER, wait=0).__enter__()):
            with pytest.raises(LockTimeout):
                buy(USER, inner)


def test_an_on_refusal_that_could_not_work_is_refused(locks):
    with pytest.raises(LockUsageError, match="on_refusal"):
        locks.guard(user="who", on_refusal="later")
    with pytest.raises(LockUsageError, match="too late"):
        locks.guard(lambda who: (yield), user="who", on_refusal=print)
