"""Random values, the same in every run."""

from datetime import UTC, timedelta, timezone

from hypothesis import settings
from hypothesis import strategies as st

from .samples import BERLIN, Access, Color, Level, Order, Point, Region, Wallet

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
texts = st.text('a7"\\\x00é\ud83d\ude00\U0001f600', max_size=4)
words = st.text('a7"\\\x00é\U0001f600', max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
zones = st.sampled_from([None, UTC, BERLIN, timezone(timedelta(minutes=-210), "NST")])
hashables = st.one_of(
    *[scalars, texts, st.binary(), st.uuids(), st.decimals(allow_nan=False), st.dates()],
    *[st.timedeltas(), st.times(timezones=zones), st.datetimes(timezones=zones)],
    st.sampled_from([Color.RED, Level.LOW, Region.KR, Access(3), Order.Line(1)]),
)
data = st.recursive(
    hashables | st.sets(hashables, max_size=3) | st.frozensets(hashables, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(hashables, inner, max_size=3),
        st.builds(Point, inner, inner),
        st.builds(Order, inner),
        inner.map(lambda gold: Wallet(gold=gold)),
    ),
    max_leaves=8,
)
plain_json = st.recursive(
    scalars | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)
