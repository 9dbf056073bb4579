"""Stages that have no input: lists of shards, mixtures and iterables."""
