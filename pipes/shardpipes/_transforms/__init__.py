"""Stages that are functions of one item, which the plan fuses into programs for the workers."""
