"""`python -m jaxoffload doctor`"""

import argparse
import sys

from jaxoffload import doctor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m jaxoffload")
    parser.add_argument("command", choices=["doctor"], help=doctor.__doc__)
    parser.parse_args()
    sys.exit(0 if doctor.examine() else 1)
