import sys

from jaxbreg.applications.cli import main

sys.exit(main())
