"""What earlier releases stored, turned into today's form. The rest of the package knows one format."""
