"""What the stages share: options, the buffer, the plan, and the records of a packed folder."""
