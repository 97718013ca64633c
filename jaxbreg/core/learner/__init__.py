"""The default model's arithmetic over rows. Arrays have rows along their last axis."""
