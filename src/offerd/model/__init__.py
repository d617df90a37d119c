"""The values that every core computes with, and the services that cores are given."""
