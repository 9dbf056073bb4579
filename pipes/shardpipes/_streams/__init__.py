"""Stages that look at values and remember something between items, and so take them one by one."""
