"""The manual's pages, whose examples run as tests."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


FRAMEWORKS = (
    ROOT / "docs" / "frameworks.md"
)  # these need other libraries, so the frameworks' tests run them


OPERATIONS = ROOT / "docs" / "operations.md"


ONCE = ROOT / "docs" / "once.md"
DATABASE = ROOT / "docs" / "database.md"
TESTING = ROOT / "docs" / "testing.md"  # and test_testing.py this one


def examples_in(page, url="memory://"):
    text = page.read_text().replace("redis://127.0.0.1:6379/0", url)
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert "6379" not in "".join(examples).replace(url, "")
    return examples
