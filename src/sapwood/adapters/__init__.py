"""Sapwood's judges and agents inside other frameworks' trainers."""
