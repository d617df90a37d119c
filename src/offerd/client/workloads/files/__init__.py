"""The files that `offerd apply` takes. `job_file` reads any of them, and says where a mistake is.

`tables` checks the settings, and `lines` finds their lines in TOML. `marathon` and `chronos` translate those
frameworks' JSON into settings, with the help of `translation`.
"""
