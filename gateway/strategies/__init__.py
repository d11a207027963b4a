"""One route type a file, and what several of them share. `capability_router` is in ../local_first."""
