"""The trainer's share of the work: decoding images on a device, and moving batches to one."""
