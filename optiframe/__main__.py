import sys

from optiframe.cli import main

sys.exit(main())
