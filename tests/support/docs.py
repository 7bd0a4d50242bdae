"""Reading the manual."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]}


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in fenced if language in languages]
