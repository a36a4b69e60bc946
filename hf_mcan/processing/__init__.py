"""Text and images to model inputs. Files here import only their siblings, because checkpoints carry copies."""
