"""The product, broken on purpose inside a worker. The checker must catch each of these."""


def break_the_lock():
    """A holder counts on more time than Redis gave it, and does not believe that it is gone."""
    from userlock._acquisition import acquisition

    def lose_by_the_clock_alone(self, reason, *step, lose=acquisition.Acquisition.lose):
        if reason is acquisition.Loss.EXPIRED:
            lose(self, reason, *step)

    replace(acquisition, "margin", lambda seconds: -4 * seconds)
    replace(acquisition.Acquisition, "lose", lose_by_the_clock_alone)


def break_the_commit_check():
    """A commit overlooks a rival's."""
    from userlock._sql.versions import Versions

    replace(Versions, "is_unchanged", lambda *_: True)


def break_the_receipt():
    """The receipt is kept only with the answer, and not with the handler's own commit."""
    from userlock._sql import transaction

    check = transaction.check_commit
    replace(transaction, "check_commit", lambda driver, blocks, _: check(driver, blocks, {}))


def replace(owner, name, value):
    assert hasattr(owner, name), f"{owner} no longer has {name}"
    setattr(owner, name, value)


BREAKAGES = {
    "lock": break_the_lock,
    "commit check": break_the_commit_check,
    "receipt": break_the_receipt,
}
