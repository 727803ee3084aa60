"""What a run does first: it turns what users wrote, redid and refused, and what judges say, into feedback."""
