"""The data policies, and the audit log of what left the machine. gateway/gate.py enforces them."""
