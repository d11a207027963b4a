"""The HTTP front door: proxy, protocols, routing and upstreams."""
