"""The commands that decide how roles share the cluster. `quota` and `weights` are in `role_settings`."""
