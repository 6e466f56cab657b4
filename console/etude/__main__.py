import sys

from etude.cli.main import main

sys.exit(main())
