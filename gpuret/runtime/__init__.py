"""What every layer needs: the device, the memory budget, ranks, atomic files, progress and errors."""
