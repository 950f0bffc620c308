"""Keeps compiled graphs on disk, so that another process need not differentiate and lower them again."""
