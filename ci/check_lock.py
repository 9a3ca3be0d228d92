"""Check that every installed distribution is in constraints.txt, at its locked version.

Usage: python -m ci.check_lock
"""

import sys
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

LOCK_FILE = Path(__file__).parent.parent / "constraints.txt"


def list_unlocked_distributions() -> list[str]:
    lines = [line for line in LOCK_FILE.read_text().splitlines() if not line.startswith("#")]
    requirements = [Requirement(line) for line in lines]
    applicable = [
        requirement for requirement in requirements if not requirement.marker or requirement.marker.evaluate()
    ]
    specifiers = {canonicalize_name(requirement.name): requirement.specifier for requirement in applicable}
    unlocked = []
    for distribution in distributions():
        name = canonicalize_name(distribution.name)
        if name != "octavo" and distribution.version not in specifiers.get(name, ()):
            unlocked.append(f"{name}=={distribution.version}")
    return sorted(unlocked)


if __name__ == "__main__":
    unlocked = list_unlocked_distributions()
    if unlocked:
        sys.exit(f"not in {LOCK_FILE.name}: {', '.join(unlocked)}; run scripts/update_lock, or recreate .venv")
    print(f"every installed distribution is in {LOCK_FILE.name}")
