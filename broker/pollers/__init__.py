"""Watches Compute Engine, with one poller for each project. Start at `project.py`.

Google doesn't announce changes to guest attributes, each read covers one VM, and reads can share a
quota with creating VMs. So the broker's speed depends on which calls it chooses to make.
"""
