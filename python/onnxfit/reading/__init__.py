"""Reads a model's folder and the user's files, and writes arrays. What they mean is the business of the tasks."""
