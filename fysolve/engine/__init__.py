"""Fully corrective Frank-Wolfe. Start reading at `loop`."""
