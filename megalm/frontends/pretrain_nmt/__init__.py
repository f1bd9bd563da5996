"""The pretrain_nmt command line. See docs/pretrain-nmt.md."""

from collections.abc import Sequence

from megalm.frontends.flags import Flags
from megalm.frontends.pretrain_nmt.table import TABLE

_DESCRIPTION = """Pretrain mBART with the flags of YANMTT's pretrain_nmt.py.

Example: megalm pretrain-nmt -g 2 --langs en,de --mono_src a.en,a.de --tokenizer_name_or_path tokenizer -m runs/mbart"""


def parse(arguments: Sequence[str]) -> Flags:
    return Flags(TABLE, arguments, "megalm pretrain-nmt", _DESCRIPTION)
