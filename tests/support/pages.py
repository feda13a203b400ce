import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page, language):
    found = re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert found
    return found
