"""Many replicates at once. This layer owns every thread, buffer and device."""
