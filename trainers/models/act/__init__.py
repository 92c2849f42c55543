"""ACT, the action chunking transformer of the ALOHA paper (arXiv 2304.13705)."""
