"""Fetches bytes from remote stores and commands, and retries after faults."""
