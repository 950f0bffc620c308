"""Adapters for training frameworks. Only this package imports one."""
