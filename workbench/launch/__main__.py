import sys
from pathlib import Path

from workbench.launch.worker import main

main(Path(sys.argv[1]))
