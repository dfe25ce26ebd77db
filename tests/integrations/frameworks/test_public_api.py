"""`public_api.txt` lists every public name, so that no name comes or goes by accident.

After a change that is meant, run `python -m tests.support.public_api` to write the file anew.
"""

from tests.support.public_api import LISTING, listing


def test_the_listing_is_that_of_the_code():
    assert listing() == LISTING.read_text().splitlines()
