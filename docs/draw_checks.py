"""Draw the pictures of choosing-statistics.md and checking.md, by running those pages.

Each block of code that plots is followed by the image that it makes. Run this from the
repository's root: ``python docs/draw_checks.py``.
"""

import re
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
BLOCK = re.compile(r"```python\n(.*?)```\s*(?:!\[[^]]*\]\((images/[^)]+)\))?", re.DOTALL)

if __name__ == "__main__":
    az.style.use("arviz-variat")
    for page in ("choosing-statistics.md", "checking.md"):
        namespace: dict = {}
        for code, image in BLOCK.findall((DOCS / page).read_text(encoding="utf-8")):
            exec(code, namespace)
            if image:
                plt.savefig(DOCS / image, dpi=70)
            plt.close("all")
