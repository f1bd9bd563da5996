"""Running one step of a run again, to tell a bad batch from bad hardware. See docs/replay.md."""

from megalm.tools.replay.run import Replay, check_replay, replay
from megalm.tools.replay.text import format_replay, replay_as_json
