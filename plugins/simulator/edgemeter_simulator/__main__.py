"""Installs the simulator's tools."""

import sys

from edgemeter import EdgemeterError
from edgemeter_simulator.toolchain import install, toolchain

if __name__ == "__main__":
    try:
        install(tools := toolchain())
    except EdgemeterError as error:
        sys.exit(str(error))
    print(f"The simulator's tools are in {tools.folder}")
