"""`minicpm-runtime bench`: speed as a client sees it, over HTTP."""
