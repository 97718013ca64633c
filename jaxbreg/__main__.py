import sys

from jaxbreg.cli.main import main

sys.exit(main())
