"""What the commands are made of: opening, converting, extracting, publishing and watching."""
