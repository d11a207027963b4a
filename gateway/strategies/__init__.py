"""The route types, one to a file. `capability_router`, the one with a data policy, is the package `local_first`."""
