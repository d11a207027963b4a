"""`calibrate`: fits the rule by which a route keeps a local reply or hands the request to the cloud."""
