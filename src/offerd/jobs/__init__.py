"""The jobs framework: jobs, services and schedules that outlive their submitter. Begin with `core`.

It is an ordinary framework, in a process that the leading master starts, and its core is synchronous like the others.
`state` holds what is stored, and launches and follows attempts. `batch` runs jobs and their schedules, and `services`
keeps instances running. `views` lists all of that, and `daemon` is the shell around the core.
"""
