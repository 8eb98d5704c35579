"""The record of a run by step: the log, its mirrors, and what reads it back."""
