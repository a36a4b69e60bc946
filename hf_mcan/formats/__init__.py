"""What earlier releases stored, turned into today's form. A model's own upgrade travels with it, in `models/`."""
