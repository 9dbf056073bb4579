"""Stages that decide which items come, and in what order, without looking at their values."""
