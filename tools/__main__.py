import sys

from limphome.tools.cli.main import main

sys.exit(main())
