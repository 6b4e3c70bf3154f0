"""Find deleted jobs, and read and remove the records that `protocol.records` lays out."""
