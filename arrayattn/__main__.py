import sys

from arrayattn.cli import main

if __name__ == "__main__":
    sys.exit(main())
