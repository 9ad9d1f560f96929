"""Curation: the task pipeline, the experience pipeline and their service."""
