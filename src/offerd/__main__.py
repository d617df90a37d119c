import sys

from offerd.cli import main

sys.exit(main())
