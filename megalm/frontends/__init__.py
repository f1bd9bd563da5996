"""Other projects' command lines, each a translation to a megalm config. None has a loop of its own."""
