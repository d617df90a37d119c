"""The name under which offerd 0.1.0 runs the provisioner. Its supervisor may have launches queued after an upgrade."""

import runpy

if __name__ == "__main__":
    runpy.run_module("offerd.runtime.provisioner", run_name="__main__")
