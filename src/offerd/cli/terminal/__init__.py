"""Output and input. `tables` and `formats` print results, and `progress` draws a bar.

`streams` and `stdin` connect a task to this process's standard streams, and `interrupts` delivers signals.
"""
