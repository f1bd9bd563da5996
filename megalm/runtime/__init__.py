"""What a process needs in order to be a rank: launching, signals, hardware, timers, logs and files."""
