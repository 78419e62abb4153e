"""Measurements that run in a fresh process."""
