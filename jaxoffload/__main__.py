"""`python -m jaxoffload doctor`"""

import argparse
import sys
from pathlib import Path

from jaxoffload import doctor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m jaxoffload")
    parser.add_argument("command", choices=["doctor"], help=doctor.__doc__)
    parser.add_argument("--state-dir", type=Path, help="also measure this disk, and test on it")
    sys.exit(0 if doctor.examine(parser.parse_args().state_dir) else 1)
