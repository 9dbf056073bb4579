"""Stages that decide which items come, in what order and in which batch."""
