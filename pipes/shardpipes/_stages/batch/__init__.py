"""Stages that put several items into one."""
