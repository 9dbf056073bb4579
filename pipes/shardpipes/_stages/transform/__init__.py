"""Stages that compute new values from the values of their input."""
