"""Text and images to model inputs. Files here import only their siblings, because a checkpoint carries copies of them."""
