"""The product, broken on purpose inside a worker. The checker must catch each of these.

Each is given the settings of the worker's `UserLock`.
"""


def break_the_lock(_):
    """A holder counts on more time than Redis gave it, and does not believe that it is gone."""
    from userlock._acquisition import acquisition

    def lose_by_the_clock_alone(self, reason, *step, lose=acquisition.Acquisition.lose):
        if reason is acquisition.Loss.EXPIRED:
            lose(self, reason, *step)

    replace(acquisition, "margin", lambda seconds: -4 * seconds)
    replace(acquisition.Acquisition, "lose", lose_by_the_clock_alone)


def break_the_grace(settings):
    """A new primary grants locks at once."""
    settings["grace"] = 0


def break_the_commit_check(settings):
    """A commit overlooks a rival's. Without the grace, each restart lets such a rival in."""
    from userlock._sql.versions import Versions

    replace(Versions, "is_unchanged", lambda *_: True)
    break_the_grace(settings)


def break_the_receipt(_):
    """The receipt is kept only with the answer, and not with the handler's own commit."""
    from userlock._sql import transaction

    check = transaction.check_commit
    replace(transaction, "check_commit", lambda driver, holds, _: check(driver, holds, {}))


def replace(owner, name, value):
    assert hasattr(owner, name), f"{owner} no longer has {name}"
    setattr(owner, name, value)


BREAKAGES = {
    "lock": break_the_lock,
    "grace": break_the_grace,
    "commit check": break_the_commit_check,
    "receipt": break_the_receipt,
}
