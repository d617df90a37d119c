"""The output of a simulation: `results` has the figures, `summary` their text, and `page` and `plots` the HTML."""
