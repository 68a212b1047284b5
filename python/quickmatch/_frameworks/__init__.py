"""What other libraries need from a device. Each module is imported only after its library."""
