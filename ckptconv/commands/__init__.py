"""A thin function for each command. Each returns a typed report, and none prints."""
