"""Commands that work on one node's own files, and the means to run them there from outside."""
