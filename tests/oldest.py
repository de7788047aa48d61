"""Install the oldest release that pyproject.toml allows of each library."""

import subprocess
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
pins = [each.replace(">=", "==") for each in project["dependencies"]]
sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", "-q", *pins]))
