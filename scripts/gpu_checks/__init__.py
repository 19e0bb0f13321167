"""The sections of ``gpu_check.py``. Each is a module whose ``run(rig)`` yields findings."""
