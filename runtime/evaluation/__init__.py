"""`eval`: a route beside its strong model alone, over the same tasks."""
