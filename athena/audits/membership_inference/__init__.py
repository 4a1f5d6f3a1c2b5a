"""Membership inference and canary exposure: what a model reveals about single training samples."""
