"""What a bank does, on whichever library."""


class Bank:
    begins_at_once = False  # on SQLite, and not only before the first write

    def __enter__(self):
        return self

    def end_request(self):
        """What the library's framework does after each request."""

    def gold(self, number=1024):
        with self.transaction() as t:
            return t.load(number).gold

    def set_gold(self, gold, number=1024):
        with self.transaction() as t:
            t.sql(f"UPDATE wallets SET gold = {gold} WHERE id = {number}")

    def credit(self, number=1024, reached=lambda point: None):
        """A read-modify-write in one transaction."""
        with self.transaction() as t:
            reached("before the read")
            wallet = t.load(number)
            reached("before the write")
            wallet.gold += 1
            t.save(wallet)
            reached("before the commit")
