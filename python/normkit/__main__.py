import sys

from normkit.tools.cli import main

sys.exit(main())
