import subprocess
import sys
from pathlib import Path


def test_the_page_lists_the_operators_that_the_code_has():
    script = Path(__file__).resolve().parents[2] / "tools/operators_page.py"
    subprocess.run([sys.executable, script, "--check"], check=True)
