"""The features that width.py times. Each is a function of a `Rig`, which has a new cluster and measures the steps."""
