"""Many fits at once. It owns every thread and device, and imports only `core`."""
