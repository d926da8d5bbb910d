"""MMEngine's train loops, on the planned loader."""
