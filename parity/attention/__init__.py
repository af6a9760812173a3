"""Check attention kernels against float64, then time them."""
