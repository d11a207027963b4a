"""What every layer shares: the request, events, errors, wire messages and the home folder."""
