"""One archive for a bug report. `allowed` and `scrub` keep secrets out of it."""
