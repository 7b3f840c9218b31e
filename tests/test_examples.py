import pathlib
import re
import subprocess
import sys

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def test_fed_avg_from_scratch_streams_and_learns():
    output = subprocess.check_output([sys.executable, EXAMPLES / "fed_avg_from_scratch.py"], text=True)
    assert "1 pass over the clients, keeping no client values." in output
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 88
