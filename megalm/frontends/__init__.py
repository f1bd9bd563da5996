"""The interfaces of other programs: two sets of flags, which become a config, and Trainer."""

from megalm.frontends._flags import Flags, print_config

__all__ = ["Flags", "print_config"]
