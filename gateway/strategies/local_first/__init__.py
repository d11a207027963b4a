"""The `capability_router`: the local model first, and the cloud only as the data policy allows."""
