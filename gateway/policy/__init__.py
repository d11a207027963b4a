"""What may leave the machine, the gate that enforces it, and the record of what did."""
