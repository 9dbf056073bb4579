"""Executors, which run a plan in the calling thread, on threads, in processes or on Ray."""
