"""The machine: console, signals, watchdog, threads, worker processes, git and downloads."""
