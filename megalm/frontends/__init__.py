"""The interfaces of other programs: two sets of flags, which become a config, and Trainer."""

from megalm.frontends.flags import Flags, Parser, print_config
