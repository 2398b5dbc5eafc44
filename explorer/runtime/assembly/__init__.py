"""From a finished recording to a `Graph`."""
