"""Jobs and their tasks. Nothing here talks to a master: `offerd.client.scheduler` does that.

A user describes a job with `request` (sizes and places) and `command` (what runs, with the forms of text in
`container`), or with a `template` of both, and watches it through `job` and `task`. `requested_job` decides which tasks
wait and which are retried. `placement` fits tasks into offers, `gangs` tells a gang's tasks of each other, and
`image_pins` keeps a job on one image. `definitions` and `timetable` are the settings that the jobs framework takes.
"""
