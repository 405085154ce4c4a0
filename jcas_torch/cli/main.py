"""Console-script entry points. Imports take seconds, so the Ctrl-C handler is installed before them."""

import os

from jcas_torch.cli.interrupts import guard_imports

# OpenMP reads this once, when torch loads it. By default its idle threads busy-wait, which is several times
# slower on a machine under load.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def launch_training() -> None:
    with guard_imports():
        from jcas_torch.cli.train.command import main
    main()


def launch_inference() -> None:
    with guard_imports():
        from jcas_torch.cli.infer.command import main
    main()


def launch_painting() -> None:
    with guard_imports():
        from jcas_torch.cli.paint import main
    main()


def launch_check() -> None:
    with guard_imports():
        from jcas_torch.cli.check import main
    main()
