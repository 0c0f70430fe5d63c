"""Static traces: recording a call, the guards on what it depends on, and its replay."""
