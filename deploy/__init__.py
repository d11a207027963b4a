"""Service definitions, which `minicpm-runtime service` fills in."""
