"""Reading data from object storage and from the Hugging Face hub. See docs/data.md."""

# ruff: noqa: F401
from data_utils.remote.blocks import BLOCK_BYTES, read_blocks
from data_utils.remote.copies import local_copy, read_pieces
from data_utils.remote.paths import AnyPath, RemotePath, as_path
from data_utils.remote.session import remote_session
