"""The HTTP server: access control, endpoints, routing, redaction and upstream clients."""
