"""Names the fault in a kernel that someone else wrote, from its outputs."""
