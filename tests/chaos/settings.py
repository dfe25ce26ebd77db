"""What the campaign, its clients and its workers agree on. Times are scaled down, in seconds."""

LOCK = {"lease": 2, "wait": 1, "max_hold": 10, "redis_timeout": 0.4}
GRACE = LOCK["redis_timeout"] + 1  # less than a lease, so that a holder has to reclaim its lock
DETECTION_MS = 500  # until a silent primary counts as down
LONG_FAULT = LOCK["lease"] + 0.5

HOSTS = [f"127.0.0.{number}" for number in range(11, 15)]  # one for each worker
USERS = 4
ACCOUNTS_PER_USER = 3  # with two, a stale write would overwrite both and keep the total right
ACCOUNTS = USERS * ACCOUNTS_PER_USER
OPENING_GOLD = 1_000_000


def owner_of(account):
    return account // ACCOUNTS_PER_USER
